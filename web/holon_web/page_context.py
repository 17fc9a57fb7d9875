"""What each page's handler is given: the caller, the client, and the Jinja templates."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlencode

import jinja2
from fastapi import Depends, Query, Request
from fastapi.responses import HTMLResponse

from holon.config.settings import Settings
from holon.display import approval_choices, ask_details, formats
from holon.display.formats import arguments_as_text, call_summary, parse_arguments
from holon.domain.model_calls import Usage
from holon.domain.network_allowlist import network_in_words
from holon.domain.policy import strictest
from holon.domain.records import HolonError, derive_id
from holon.domain.text import clip, exact, headline, visible
from holon.domain.work import Ask
from holon.engine.rules import review
from holon.engine.views import AgentView, WorkView
from holon_bus.bus import now
from holon_bus.client import Client
from holon_bus.client.agents import TurnView
from holon_bus.client.history import JournalRanges
from holon_bus.client.internal.screen_queries import DashboardQueries
from holon_bus.host_and_settings_owner import Owner, Ownership
from holon_bus.local.config_files import load_valid_settings
from holon_bus.local.home import Home
from holon_web import diff_view, safe_html
from holon_web.live_updates import LiveUpdates

PAGE_ROWS = 50
MOST_AGENTS = 200
"""A page lists at most this many agents. Others are chosen by typing their name."""


def url(path: str, /, **query: Any) -> str:
    given = {name: 1 if value is True else value for name, value in query.items() if value}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def gist(markdown: str, limit: int = 120) -> str:
    """Return the start of a Markdown text on one line, without the commonest markup."""
    marks = r"\*\*|```\w*|`|^ *(#+|[-*>]) "
    text = re.sub(r"(?<![\w\]])!?\[([^][]+)\]\([^\s()]+\)", r"\1", markdown[: limit * 4])
    return headline(re.sub(marks, "", text, flags=re.MULTILINE), limit)


@dataclass(frozen=True)
class BudgetUse:
    share: float
    used: str
    limit: str


def nearest_limit(usage: Usage, usd: float, tokens: float | None) -> BudgetUse:
    """Compare usage with whichever limit of a budget it will reach first."""
    counted, dollars = formats.tokens(usage), formats.dollars
    by_cost = BudgetUse(usage.cost_usd / usd if usd else 1, formats.cost(usage), dollars(usd))
    if tokens is None:  # Nothing caps a model that has no known price.
        is_unpriced = usage.unpriced_calls and not usage.cost_usd
        return BudgetUse(0, by_cost.used, "") if is_unpriced else by_cost
    by_tokens = BudgetUse(
        counted / tokens, formats.count(counted), formats.count(tokens) + " tokens"
    )
    return max(by_cost, by_tokens, key=lambda use: use.share)


def _masking(show: Callable[..., Any]) -> Callable[..., Any]:
    """Make a filter mask secrets for viewers first, since its tags could split a secret."""

    @jinja2.pass_context
    def shown(context: jinja2.runtime.Context, text: str, *more: Any, **named: Any) -> Any:
        return show(context["visit"].masked(text), *more, **named)

    return shown


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("holon_web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals |= {"url": url, "now": now, "PAGE_ROWS": PAGE_ROWS, "MOST_AGENTS": MOST_AGENTS}
TEMPLATES.globals |= {"nearest_limit": nearest_limit}
TEMPLATES.filters |= {
    "choices": lambda ask: approval_choices.choices(ask.model_dump()),
    "request": lambda ask: approval_choices.request(ask.model_dump()),
    "details": lambda ask: ask_details.details(ask.model_dump()),
    "strictest": strictest,
    "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "label": lambda name: name.replace("_", " ").capitalize(),
    "short": formats.count,  # Jinja has a `count` of its own.
    "arguments": arguments_as_text,
    "call_summary": lambda call: call_summary(call.name, parse_arguments(call.arguments)),
    "network": lambda policy: network_in_words(policy.sandbox, policy.network),
}
TEMPLATES.filters |= {
    show.__name__: _masking(show)
    for show in (safe_html.markdown, safe_html.code, safe_html.terminal, safe_html.marked)
}
TEMPLATES.filters |= {
    show.__name__: show
    for show in (
        *(visible, exact, clip, headline, gist, formats.plural, formats.next_fire),
        *(diff_view.file_name, diff_view.file_anchor, formats.uncertain_files),
        *(formats.duration, formats.relative, formats.dollars, formats.cost, formats.tokens),
    )
}


PageNumber = Annotated[int, Query(ge=1, le=1_000_000)]
ProviderRows = Callable[[Home, Settings], list[dict[str, Any]]]


@dataclass(frozen=True)
class MenuEntry:
    text: str
    path: str
    icon: str
    keys: str
    """Its keyboard shortcut, as keys pressed one after the other."""
    for_operators: bool = False


@dataclass(frozen=True)
class AppState:
    """The objects that all requests share."""

    holon: Client
    home: Home
    provider_rows: ProviderRows
    suggested: Mapping[str, str]
    """A model to start with, by provider."""
    updates: LiveUpdates
    stretches: JournalRanges
    menu: list[MenuEntry]


class PageContext:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.shared: AppState = request.app.state.shared
        self.holon: Client = self.shared.holon
        self.overview: DashboardQueries = self.holon.internal.overview
        self.name: str = request.state.caller.name
        self.may_act: bool = request.state.caller.role == "operator"
        self.path: str = request.url.path
        self.today = now().astimezone().date()

    def masked(self, text: str) -> str:
        if self.may_act:
            return text
        return str(self.request.state.masked(text.encode(errors="replace")).decode())

    def here(self, **changes: Any) -> str:
        """Return this page's URL with some query parameters changed."""
        return url(self.request.url.path, **{**self.request.query_params, **changes})

    def files_of(self, agent_id: str, item_id: str | None = None) -> str:
        """Return the page that an agent's links to files open. A viewer has none."""
        return url("/files", agent=agent_id, item=item_id) if self.may_act else ""

    def may_write_to(self, agent: AgentView | None) -> bool:
        """Return whether the caller can send it messages. A child that has reported takes none."""
        if not (self.may_act and agent and agent.status != "deleted"):
            return False
        return not agent.identity.parent or bool(agent.open_work_items)

    def for_operators(self, what: str) -> None:
        if not self.may_act:
            raise HolonError("forbidden", f"{what} are for operators.", "You are a viewer.")

    async def publisher(self) -> Owner | None:
        """Return the other home whose settings are in force, if there is one."""
        rival = await Ownership(self.holon.bus, self.shared.home, "settings").rival()
        return rival if rival and await self.holon.bus.settings() != Settings() else None

    async def settings(self) -> Settings:
        """Return the file's valid settings, or those in force if it is unreadable or not used."""
        if not await self.publisher():
            with contextlib.suppress(HolonError):
                return load_valid_settings(self.shared.home)[0]
        return await self.holon.bus.settings()

    async def providers(self) -> list[dict[str, Any]]:
        shared = self.shared
        return await asyncio.to_thread(shared.provider_rows, shared.home, await self.settings())

    async def spent_today(self, agents: Iterable[AgentView]) -> dict[str, Usage]:
        """Return today's usage of each agent with its descendants, as its budget counts it."""
        named = {agent.identity.agent_id: agent for agent in agents}
        made, today = await self.overview.made_by(named), self.today.isoformat()

        def spent(family: Iterable[AgentView]) -> Usage:
            days = (one.today for one in family if one.today and one.today.date == today)
            return sum((usage for day in days for usage in day.models.values()), Usage())

        return {id: spent((agent, *made[id])) for id, agent in named.items()}

    async def stopped(self, asks: Iterable[Ask]) -> set[str]:
        """Return the ids of the stopped agents among those that these asks are from."""
        agents = await self.holon.bus.agents.all()
        asking = (agents.get(ask.agent_id) for ask in asks)
        return {one.identity.agent_id for one in asking if one and one.status == "stopped"}

    async def version_of(self, item: WorkView) -> str:
        """Return a text that changes whenever the WorkItem's review page may have."""
        state = (await self.holon.bus.journal.load(item.agent_id)).state
        tasks = [task.id for task in state.tasks.values() if task.work_item_id == item.id]
        # An undo or a merge shows only in what the model is to be told of it.
        thread, notices = state.threads.get(item.id), state.agent and state.agent.review_notices
        told = len(thread.unread) if thread else notices
        progress = item.revision, item.activity, item.usage.calls, tasks
        return derive_id("version", progress, told, review.worktree_of(state, item.id))

    async def turns(self, agent_id: str) -> tuple[TurnView, ...]:
        """Return an agent's turns. Read them before its history, so no reply is in neither."""
        agent = await self.holon.bus.agents.get(agent_id)
        return (await self.holon.agents.state(agent_id)).turns if agent and agent.running else ()

    async def show(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        roster = await self.overview.roster(MOST_AGENTS)
        frame = {
            "agents": roster.rows,
            "agent_count": roster.total,
            "needs": (await self.overview.asks(0)).total,
            "world": await self.holon.bus.shared_config(),
        }
        html = await asyncio.to_thread(self.render, template, **frame | values)
        return HTMLResponse(html.encode(errors="replace"), status)

    def render(self, template: str, **values: Any) -> str:
        return TEMPLATES.get_template(f"{template}.html").render(visit=self, **values)


async def _visit(request: Request) -> PageContext:
    return PageContext(request)


Context = Annotated[PageContext, Depends(_visit)]
