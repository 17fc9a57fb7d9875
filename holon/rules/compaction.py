"""What becomes of a history that has outgrown the window. `holon.summaries` chooses the cut."""

from holon.events import CeilingSet
from holon.rules import turns
from holon.state import Ceiling
from holon.step import Step


def on_refusal(step: Step, ceiling: Ceiling, text: str) -> None:
    """The provider counts more tokens than we do: aim lower, for as long as that shortens it."""
    old = step.state.ceiling
    if old and old.model == ceiling.model and ceiling.refused >= old.refused:
        step.emit(CeilingSet(ceiling=None))
        advice = "Even without its history it does not fit: use a larger model or fewer tools."
        turns.fail(step, f"{text}\n{advice}")
    else:
        step.emit(CeilingSet(ceiling=ceiling))
