"""Policy: what an agent may do and spend. It is part of the agent, and only an operator sets it."""

import difflib
import json
import re
import tomllib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from holon.records import HolonError, Record
from holon.settings import Family, Variable
from holon.shell import UNCLEAR
from holon.text import fits

Sandbox = Literal["off", "guarded", "workspace", "read-only"]
Action = Literal["allow", "ask", "deny"]
SANDBOXES: tuple[Sandbox, ...] = get_args(Sandbox)
ACTIONS: tuple[Action, ...] = get_args(Action)
"""Both from the loosest to the strictest."""

_Folded = BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given)
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
_Count = Annotated[int, Field(ge=1, lt=2**62, strict=True)]


class _Exact(Record):
    """A misspelt key that was ignored would leave an agent with more than its operator meant."""

    model_config = ConfigDict(extra="forbid")


class Rule(_Exact):
    tool: str = "*"
    match: str = "*"
    """For the call's main argument. `*` is any text."""
    action: Annotated[Action, _Folded]
    outside_content: bool = False
    """It applies only to work that has taken in what strangers wrote."""
    expires_after_seconds: Annotated[_Count, Field(le=10**9)] | None = None


class Budget(_Exact):
    usd_per_day: _Amount = 50
    usd_per_work_item: _Amount = 25
    tokens_per_day: _Count = 50_000_000
    tokens_per_work_item: _Count | None = None
    rounds_per_turn: _Count = 200


class Policy(_Exact):
    sandbox: Annotated[Sandbox, _Folded] = "guarded"
    network: bool = True
    families: tuple[Annotated[Family, _Folded], ...] | None = None
    secrets: dict[Variable, str] = {}
    """Credential profiles, by the environment variable that commands get each in."""
    rules: tuple[Rule, ...] = Field(default=(), max_length=1000)
    budget: Budget = Budget()

    def rule_for(self, tool: str, subject: Sequence[str], outside: bool) -> Rule | None:
        """The first that fits any spelling of the subject."""
        possible: list[Rule] = []
        for rule in self.rules:
            applies = fits(rule.tool.lower(), tool.lower()) and (
                outside or not rule.outside_content
            )
            # Allowing goes by the plainest spelling alone, so that a path cannot climb out.
            plain = [one for one in subject if one[:1] == "/" or rule.match[:1] != "/"][:1]
            spellings = plain if rule.action == "allow" else subject
            # GitHub's names have no case.
            fold = str.lower if tool.startswith("Git") else str
            # A rule that was copied from a web page may hold no-break spaces.
            retyped = rule.match if rule.action == "allow" else rule.match.replace("\u00a0", " ")
            patterns = {fold(rule.match), fold(retyped)}
            if applies and any(fits(one, fold(text)) for one in patterns for text in spellings):
                possible.append(rule)
                break
            if applies and rule.action != "allow" and UNCLEAR in subject:
                possible.append(rule)
        # Only for a part that could not be read are there several, and any of them might fit it.
        return max(possible, key=lambda rule: rule.action == "deny", default=None)


class Bound(Record):
    """An agent's say over itself and all that it makes."""

    agent_id: str
    policy: Policy | None
    """None if it has only what its own makers allow."""
    raised: dict[str, float] = {}
    """Limits that an operator raised, by `budgets.Over.key`."""
    work_item_id: str | None = None
    """The item of that agent which pays for this one."""


class Confinement(Record):
    """What a host enforces for one job or read."""

    sandbox: Sandbox
    network: bool = True
    roots: tuple[str, ...] = ()
    """The agent's workspaces and worktrees."""
    repositories: tuple[str, ...] = ()
    """Those that the worktrees belong to, whose git folders a commit there writes to."""
    secrets: dict[str, str] = {}


def strictest(policies: Sequence[Policy]) -> Policy:
    """What all of them permit, but for rules and budgets, which each apply in their own right."""
    first, chosen = policies[0], [p.families for p in policies if p.families is not None]
    return (
        Policy(
            sandbox=max((policy.sandbox for policy in policies), key=SANDBOXES.index),
            network=all(policy.network for policy in policies),
            families=tuple(f for f in chosen[0] if all(f in c for c in chosen)) if chosen else None,
            secrets={
                name: profile
                for name, profile in first.secrets.items()
                if all(policy.secrets.get(name) == profile for policy in policies)
            },
        )
        if len(policies) > 1
        else first
    )


def within(inner: Sequence[Policy], outer: Sequence[Policy]) -> bool:
    """Whether an agent under `inner` can surely do nothing that one under `outer` cannot."""
    own, both = strictest(inner), strictest([*inner, *outer])
    same = (own.sandbox, own.network, own.secrets) == (both.sandbox, both.network, both.secrets)
    everything = get_args(Family)
    families = [set(everything if p.families is None else p.families) for p in (own, both)]
    limiting = (p.rules for p in outer if any(rule.action != "allow" for rule in p.rules))
    ruled = all(any(policy.rules == rules for policy in inner) for rules in limiting)
    return same and families[0] == families[1] and ruled


def parse(given: str | dict[str, Any]) -> Policy:
    """From TOML, or the same as data."""
    try:
        return Policy.model_validate(
            tomllib.loads(given.lstrip("\ufeff")) if isinstance(given, str) else given
        )
    except tomllib.TOMLDecodeError as error:
        raise HolonError("invalid", f"The policy is not TOML: {error}.") from None
    except RecursionError:
        raise HolonError("invalid", "The policy is nested too deeply.") from None
    except ValidationError as error:
        faults = "; ".join(map(_fault, error.errors()[:5]))
        raise HolonError("invalid", f"The policy is refused. {faults}.") from None


def as_toml(policy: Policy, *, brief: bool = False) -> str:
    """What `parse` reads back. `brief` leaves out the budget."""

    def lines(values: dict[str, Any]) -> list[str]:
        return [
            f"{k} = {json.dumps(v, ensure_ascii=False)}".replace("\x7f", "\\u007f")
            for k, v in values.items()
        ]

    top = policy.model_dump(include={"sandbox", "network", "families"}, exclude_none=True)
    tables = [lines(top)]
    tables += [["[secrets]", *lines(policy.secrets)]] if policy.secrets else []
    tables += [["[[rules]]", *lines(r.model_dump(exclude_defaults=True))] for r in policy.rules]
    tables += [] if brief else [["[budget]", *lines(policy.budget.model_dump(exclude_none=True))]]
    return "\n\n".join(map("\n".join, tables)) + "\n"


def _fault(error: Any) -> str:
    steps = (f"[{step + 1}]" if isinstance(step, int) else f".{step[:60]}" for step in error["loc"])
    place = re.sub(r"^\.|\.\[key\]", "", "".join(steps))
    if error["type"] != "extra_forbidden":
        return f"{place}: {error['msg'].removeprefix('Value error, ')}"
    tables: dict[str, type[Record]] = {"rules": Rule, "budget": Budget}
    table = tables.get(error["loc"][0], Policy)
    near = difflib.get_close_matches(error["loc"][-1].lower(), table.model_fields, n=1)
    known = (
        f"did you mean {near[0]}" if near else f"the keys here are {', '.join(table.model_fields)}"
    )
    return f"{place}: no such key ({known})"
