"""The briefing that opens a turn: how the work stands, from the records alone."""

from collections.abc import Collection, Iterator
from datetime import datetime

from holon.envelopes import envelope
from holon.messages import OPERATOR, RUNTIME
from holon.rules import tasks
from holon.state import State, Thread
from holon.text import clip, headline
from holon.views import activity
from holon.work import GENERAL, Wait, WorkItem, item_id

LISTED = 40
_MARKS = {"pending": " ", "in_progress": "~", "completed": "x"}


def briefing(
    state: State, thread_id: str, now: datetime, visible: Collection[str], budget: int
) -> str:
    """`visible` names the messages that the request already holds word for word."""
    thread = state.threads[thread_id]
    lines = [
        f"Time: {now:%Y-%m-%dT%H:%M:%SZ}",
        f"Working directory: {state.root(thread_id) or 'your AgentHome'}",
        *(_general(state) if thread_id == GENERAL else _item(state, thread, budget)),
        *_surroundings(state, thread),
    ]
    earlier = [i for i in thread.instructions if i.ref.id not in visible]
    if earlier:
        lines.append(
            "The operator's earlier words on this work follow. They still bind you, "
            "but do not redo what is done or belongs to another WorkItem."
        )
    parts = [envelope(RUNTIME, "\n".join(lines))]
    return "\n".join(parts + [envelope(OPERATOR, i.text, earlier="true") for i in earlier])


def describe_item(item: WorkItem, budget: int = 20_000) -> Iterator[str]:
    yield f"Objective: {item.objective}"
    if item.plan:
        yield f"Plan ({item.plan_status}):\n{clip(item.plan, budget, 'GetWorkItem shows more')}"
    if item.todo_list:
        yield "Checklist:"
        yield from (f"- [{_MARKS[todo.state]}] {todo.text}" for todo in item.todo_list)
    if item.blocked_by:
        yield f"Blocked by: {item.blocked_by}"
    if item.report:
        yield f"Report:\n{item.report.text}"


def describe_wait(wait: Wait) -> str:
    on = f" on {wait.resource}" if wait.resource else ""
    return f"{wait.wake}{on} ({headline(wait.reason, 200)})"


def _item(state: State, thread: Thread, budget: int) -> Iterator[str]:
    yield f"This turn is for WorkItem {thread.id}."
    yield from describe_item(state.items[thread.id], budget)
    if thread.follows:
        yield f"It follows: {', '.join(follow.resource for follow in thread.follows)}"
    if others := len(state.items) - 1:
        yield f"You have {others} other open WorkItems, which get their own turns."


def _general(state: State) -> Iterator[str]:
    yield "This turn is for the general conversation, not for a WorkItem."
    items = sorted(state.items.values(), key=lambda item: item.updated_at)
    if items:
        yield f"Open WorkItems ({len(items)}):"
    for item in items[-LISTED:]:
        thread = state.threads[item.id]
        wait = f" for {describe_wait(thread.wait)}" if thread.wait else ""
        yield f"- {item.id} {headline(item.objective)}: {activity(state, thread)}{wait}"
    if state.closed:
        yield "Lately closed:"
    yield from (f"- {c.id} {c.objective}: {c.state}. {c.summary}" for c in state.closed)


def _surroundings(state: State, thread: Thread) -> Iterator[str]:
    def concerns(work_item_id: str | None) -> bool:
        return thread.id == GENERAL or work_item_id == item_id(thread.id)

    if thread.woken_from:
        yield f"You were waiting for {describe_wait(thread.woken_from)}. Wait again if you must."
    for ask in [a for a in state.asks.values() if concerns(a.work_item_id)][-LISTED:]:
        if ask.kind != "attention":
            yield f"Unanswered {ask.kind} of {ask.thread}: {headline(ask.text, 300)}"
    for task in [t for t in state.tasks.values() if concerns(t.work_item_id)][-LISTED:]:
        yield f"Task {tasks.standing(task)}"
    for timer in [t for t in state.timers.values() if concerns(t.work_item_id)][-LISTED:]:
        yield f"Timer {timer.id}, next at {timer.next_fire_at:%FT%TZ}: {headline(timer.summary)}"
    if thread.missed:
        yield f"{thread.missed} older events came too but are not shown: check their source."
