"""Request bodies: bounded, and known to be sound JSON before any route sees them."""

import json
import math
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from holon.records import HolonError
from holon_bus.home import decode
from holon_gateways.http.errors import DELIVERY_PATHS

MAX_BYTES = 25 * 2**20
MAX_DEPTH = 100
MAX_DIGITS = 1000

Name = Annotated[str, Field(min_length=1, max_length=4096)]
"""An id, a path or the like. An empty one is a script's unset variable, not a wish for none."""


class TooDeepError(HolonError):
    def __init__(self) -> None:
        text = f"The body is nested deeper than the limit of {MAX_DEPTH} levels."
        super().__init__("invalid", text, "Flatten it.")


class Strict(BaseModel):
    """A control body. A misspelt field is an error, since ignoring it would do something else."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_unknown_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k in cls.model_fields}

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_not_one(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ValueError("expected a number, not true or false")
        return value


class JsonBodies:
    """Leaves the bytes in `request.state.body`. No body at all counts as `{}`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_api = scope["path"].startswith("/api/") and not DELIVERY_PATHS.match(scope["path"])
        if scope["method"] in ("GET", "HEAD") or not is_api:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        # The body of a CloudEvent in binary mode is its data, of any type.
        if scope["path"] == "/api/events" and "ce-specversion" in request.headers:
            return await self._app(scope, receive, send)
        request.state.body = body = await read_body(request) or b"{}"
        read_json(body)
        # `curl -d` calls everything a form.
        if not request.headers.get("content-type", "").startswith("application/cloudevents"):
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def read_body(request: Request) -> bytes:
    # A prompt has room for its text, and for 25 MB of attachments in base64.
    limit = MAX_BYTES * 3 // 2 if request.scope["path"].endswith("/prompt") else MAX_BYTES
    too_large = HolonError("too_large", "The body is over the limit of 25 MB.", "Send less.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def read_json(body: bytes) -> Any:
    try:
        text = decode(body)
        value = json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_whole)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
        if _is_too_deep(value):
            raise TooDeepError
        return value
    except UnicodeDecodeError as error:
        fault = f"is not UTF-8, at byte {error.start}"
    except UnicodeEncodeError:
        fault = "holds a lone surrogate, which is not Unicode text"
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        fault = f"is not JSON: line {error.lineno}, column {error.colno}: {cause}"
    except RecursionError:
        raise TooDeepError from None
    except ValueError as error:
        fault = str(error)
    raise HolonError("invalid", f"The body {fault}.", "Send one JSON value in UTF-8.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"holds {text[:20]}, which is not a finite number")
    return number


def _whole(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise ValueError(f"holds a number over the limit of {MAX_DIGITS} digits")
    return int(text)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inside = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for node in inside for child in node if isinstance(child, (dict, list))]
    return bool(level)
