"""What a tool is: its arguments as a model, its docstring as the description, and `run`."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from holon.exchange import ToolSpec
from holon.jobs import Outcome, Query, Read
from holon.lookups import AnyLookup, AskHost
from holon.messages import Attachment
from holon.settings import Settings
from holon.step import Step


@dataclass(frozen=True)
class Done:
    text: str
    ok: bool = True
    changed: tuple[str, ...] = ()
    ends_turn: bool = False
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class Sent:
    """The call is a host job, whose result will come as input."""

    job_id: str


Answer = Done | Sent | AnyLookup


class Tool(BaseModel):
    """`run` is pure. It answers at once, or names the job or lookup that `finish` completes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: ClassVar[str]
    only_reads: ClassVar[bool] = False
    brings_outside: ClassVar[bool] = False
    """Its results hold what strangers wrote."""
    needs: ClassVar[str | None] = None
    """It is offered only while this is in `World.present`."""

    @classmethod
    def is_configured(cls, settings: Settings) -> bool:
        return True

    def run(self, step: Step) -> Answer:
        raise NotImplementedError

    def finish(self, step: Step, outcome: Outcome) -> Answer:
        return Done(outcome.text, ok=outcome.ok, changed=outcome.changed)

    @classmethod
    @functools.cache
    def spec(cls) -> ToolSpec:
        schema = cls.model_json_schema()
        parameters = _plain(schema, schema.get("$defs", {}))
        parameters.pop("description", None)
        description = " ".join((inspect.getdoc(cls) or "").split())
        return ToolSpec(name=cls.__name__, description=description, parameters=parameters)


def turn_root(step: Step) -> str | None:
    return step.state.root(step.turn.thread)


def ask_host(step: Step, query: Query) -> AskHost:
    return AskHost(read=Read(agent_id=step.agent.id, root=turn_root(step), query=query))


def _plain(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """The subset of JSON Schema that every provider takes: no references, unions or bounds."""
    if "$ref" in schema:
        return _plain(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    plain = _plain(schema["anyOf"][0], definitions) if "anyOf" in schema else {}
    plain |= {k: schema[k] for k in ("type", "enum", "description", "required") if k in schema}
    if "items" in schema:
        plain["items"] = _plain(schema["items"], definitions)
    if "properties" in schema:
        plain["properties"] = {k: _plain(v, definitions) for k, v in schema["properties"].items()}
    return plain
