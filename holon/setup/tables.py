"""The tables of a set-up file, which `holon apply` reads. Their keys mirror the commands' flags."""

import json
import re
import shlex
from collections.abc import Iterator
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from holon.domain.agents import MAIN
from holon.domain.channels import ChannelKind
from holon.domain.mcp_servers import CREDENTIAL
from holon.domain.model_calls import Effort, ModelName
from holon.domain.policy import Policy
from holon.domain.records import Folded, StrictRecord
from holon.engine.inputs import Line, Milliseconds

_CHAT_TOKEN = re.compile(r"^(xox[a-z]|xapp)[-.]|\d{5,}:[\w-]{20,}")
_ONLY_BY_NAME = (
    'a secret is never written here. Write "{credential:NAME}", and store it with '
    "`holon config credentials set NAME --stdin`"
)


def _reference(text: str) -> str:
    if not CREDENTIAL.fullmatch(text.strip()):
        raise ValueError(_ONLY_BY_NAME)
    return text.strip()


def _credential_name(text: str) -> str:
    if _CHAT_TOKEN.search(name := CREDENTIAL.sub(r"\1", text)):
        raise ValueError(_ONLY_BY_NAME)
    return name


def _words(given: Any) -> Any:
    return shlex.split(given) if isinstance(given, str) else given


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _moment(given: Any) -> Any:
    if isinstance(given, date) and not isinstance(given, datetime):
        raise ValueError("expected a time of day as well, as in 2030-01-31T09:00:00")
    try:
        return given if isinstance(given, datetime) else datetime.fromisoformat(given)
    except (TypeError, ValueError):
        raise ValueError("expected a time such as 2030-01-31T09:00:00") from None


def _dotted(table: dict[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{start}{key.strip()}.")
        else:
            yield start + key.strip(), value


def _match(given: Any) -> Any:
    """Take JSON text, which can say null, or a table, in which a dotted key needs no quotes."""
    try:
        given = json.loads(given) if isinstance(given, str) else given
        json.dumps(given, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise ValueError("expected a table of texts, numbers and booleans, or JSON text") from None
    return dict(_dotted(given)) if isinstance(given, dict) else given


def _filled(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("expected some text, with no NUL in it")
    return text.strip()


Text = Annotated[str, Field(max_length=4096), AfterValidator(_filled)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
Keyword = Annotated[Text, Folded]
SecretReference = Annotated[str, AfterValidator(_reference)]
CredentialName = Annotated[Text, AfterValidator(_credential_name)]
Seconds = Annotated[float, Field(strict=True)]
Duration = Annotated[Milliseconds, Field(strict=True)]


class AgentTable(StrictRecord):
    """A key that is left out is not managed, unless the file had it before."""

    template: Keyword | None = None
    host: Keyword | None = None
    new_host: StrictBool = False
    model: ModelName | None = None
    effort: Annotated[Effort, Folded] | None = None
    engine: Keyword | None = None
    stopped: StrictBool | None = None
    workspaces: Texts | None = None
    """The first is the active one."""
    replace: Annotated[tuple[Literal["role", "policy"], ...], BeforeValidator(_as_list)] = ()
    """What takes the place of the template's. Otherwise a role or a policy is added to it."""
    role: str | None = None
    role_file: Text | None = None
    policy: Policy | None = None


class _ProgramTable(StrictRecord):
    command: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    env: dict[str, str] = {}
    allow_hosts: Texts = ()
    readable: Texts = ()
    writable: Texts = ()


class EngineTable(_ProgramTable):
    preset: Keyword | None = None
    silence: Seconds = 1800


class McpTable(_ProgramTable):
    agent: Keyword = MAIN
    name: Keyword | None = None
    """Default: the table's name. It lets two agents have servers of one name."""
    url: Text | None = None
    headers: dict[str, str] = {}
    cwd: Text | None = None
    sandbox: StrictBool = True
    tools: Texts = ()
    timeout: Seconds = 120


class SourceTable(StrictRecord):
    kind: Keyword
    url: str = ""
    secret: SecretReference | None = None
    resource: str = ""
    type: str = ""
    id: str = ""
    address: str = ""


class ChannelTable(StrictRecord):
    agent: Keyword = MAIN
    kind: Annotated[ChannelKind, Folded]
    only: Texts = ()
    credential: CredentialName | None = None
    app_credential: CredentialName | None = None
    api_url: Text | None = None


class SubscriptionTable(StrictRecord):
    agent: Keyword = MAIN
    resource: Text
    type: Text = "*"
    match: Annotated[dict[str, Any], BeforeValidator(_match)] = {}
    open_work_item: str | None = None
    workspace: Text | None = None
    backfill: StrictBool = False


class TimerTable(StrictRecord):
    agent: Keyword = MAIN
    summary: Line
    cron: Text | None = None
    every_ms: Duration | None = None
    after_ms: Duration | None = None
    at: Annotated[datetime, BeforeValidator(_moment)] | None = None
    timezone: Text | None = None
    open_work_item: StrictBool = False


TABLES: dict[str, type[StrictRecord]] = {
    "engines": EngineTable,
    "agents": AgentTable,
    "mcp": McpTable,
    "sources": SourceTable,
    "channels": ChannelTable,
    "subscriptions": SubscriptionTable,
    "timers": TimerTable,
}
"""In the order in which they are applied, so that no work starts before its agent is set up."""
