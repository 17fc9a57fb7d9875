"""What an operator needs beside an ask's text to judge it, in the words that every interface shows.

An ask is given as its JSON, so that the command line can use this without loading pydantic.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from holon.display.formats import plural
from holon.domain.text import exact, headline

Json = Mapping[str, Any]
Tone = Literal["plain", "good", "bad", "warn"]
_SHOWN_CHECKS = 5
_CHECKLIST = "Checklist"
_BOXES = {"pending": "[ ]", "in_progress": "[~]", "completed": "[x]"}
_MERGE_COMMAND = re.compile(r"\bgh\s+pr\s+merge\b")


class Detail(NamedTuple):
    """A labelled fact. Its text is plain, with every invisible character escaped."""

    label: str
    text: str
    tone: Tone = "plain"
    url: str = ""
    """The web page that the text names."""


def details(ask: Json) -> list[Detail]:
    """Return the facts that Holon has about an ask. A question's plan is in its field `plan`."""
    found = [Detail("Work", ask["objective"])] if ask["objective"] else []
    if approval := ask["approval"]:
        found += _of_approval(approval)
    if ask["todo_list"]:
        found.append(Detail(_CHECKLIST, checklist(ask["todo_list"])))
    return [one._replace(text=exact(one.text)) for one in found]


def checklist(todos: Sequence[Json]) -> str:
    return "\n".join(f"{_BOXES[todo['state']]} {headline(todo['text'], 300)}" for todo in todos)


def full_text(ask: Json) -> str:
    """Return an ask with its details and plan, for a terminal or a notification."""
    rows = [_row(one) for one in details(ask)]
    if ask["approval"]:  # The details come first, since the call may be long enough to be cut.
        return "\n\n".join(filter(None, ("\n".join(rows), exact(ask["text"]))))
    plan = f"Plan:\n{ask['plan']}" if ask["plan"] else ""
    return "\n\n".join(filter(None, (ask["text"], "\n".join(rows), plan)))


def _row(detail: Detail) -> str:
    start = "\n" if detail.label == _CHECKLIST else " "  # So that its boxes line up.
    text = start + "\n".join(filter(None, (detail.text, detail.url)))
    return f"{detail.label}:" + text.replace("\n", "\n  ")


def _of_approval(approval: Json) -> Iterator[Detail]:
    yield from (Detail(label, text) for label, text in approval["refers_to"].items())
    if any(_MERGE_COMMAND.search(subject) for subject in approval["subjects"]):
        yield Detail("CI", "Not read: Holon cannot tell which commit a command merges.", "warn")
    if not (facts := approval["github"]):
        return
    if subject := facts["subject"]:
        yield from _of_subject(subject)
    if checks := facts["checks"]:
        yield _commit(checks["commit"], subject["head"] if subject else "")
        yield _ci(checks)
    if stack := facts.get("stack"):
        yield from _of_stack(stack)
    if push := facts["push"]:
        yield _pushed(push)


def _of_subject(subject: Json) -> Iterator[Detail]:
    label = "Pull request" if subject["is_pull_request"] else "Issue"
    if subject["error"]:
        yield _unread(label, subject)
        return
    yield Detail(label, headline(subject["title"], 300), url=_link(subject))
    by = subject["author"] and f"by {subject['author']}"
    into = subject["base"] and f"into {subject['base']}"
    state = ", ".join(filter(None, (subject["state"].capitalize(), by, into)))
    yield Detail("State", state, "plain" if subject["state"] == "open" else "warn")


def _of_stack(stack: Json) -> Iterator[Detail]:
    if stack["error"]:
        yield _unread("Stack", stack)
    for pull in stack["below"]:
        subject, number = pull["subject"], pull["number"]
        text = f"{headline(subject['title'], 300)}, at {subject['head'][:12]}"
        yield Detail(f"Also merges #{number}", text, "warn", _link(subject))
        yield _ci(pull["checks"])._replace(label=f"CI of #{number}")


def _link(subject: Json) -> str:
    return str(subject["url"]) if re.fullmatch(r"https?://[!-~]+", subject["url"]) else ""


def _commit(commit: str, head: str) -> Detail:
    if head and head != commit:
        text = f"{commit[:12]}, but the head is now {head[:12]}, so the merge will be refused."
        return Detail("Merges", text, "bad")
    return Detail("Merges", commit[:12] + ", its head" * bool(head))


def _ci(checks: Json) -> Detail:
    if checks["error"]:
        return _unread("CI", checks)
    kinds = (kind for kind in ("failed", "pending", "passed", "skipped") if checks[kind])
    counts = "; ".join(f"{len(checks[kind])} {kind} ({_names(checks[kind])})" for kind in kinds)
    if checks["failed"]:
        return Detail("CI", f"Failed: {counts}", "bad")
    if checks["pending"]:
        return Detail("CI", f"Not finished when this was asked: {counts}", "warn")
    if checks["passed"]:
        return Detail("CI", f"Passed: {counts}", "good")
    return Detail("CI", f"No check has run on this commit{': ' * bool(counts)}{counts}", "warn")


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN_CHECKS]) + ", …" * (len(names) > _SHOWN_CHECKS)


def _pushed(push: Json) -> Detail:
    if push["error"]:
        return _unread("Pushes", push)
    rows = [f"{push['commit'][:12]}, with {plural(push['total'], 'new commit')}", *push["newest"]]
    return Detail("Pushes", "\n".join(rows) + "\n…" * (push["total"] > len(push["newest"])))


def _unread(label: str, part: Json) -> Detail:
    return Detail(label, f"Could not be read. {headline(part['error'], 300)}", "warn")
