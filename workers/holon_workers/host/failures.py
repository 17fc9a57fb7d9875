"""Puts what went wrong into words for the model, and keeps outcomes fit to leave the host."""

from holon.jobs import RESULT_CHARS, Outcome
from holon.records import HolonError
from holon_workers.host.paths import Place

EXPECTED = (HolonError, OSError, UnicodeError)
"""What bad input and an unwilling file system raise. Anything else is a bug."""


def failure(error: Exception) -> Outcome:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return Outcome(ok=False, text=clip(text))


def masked(place: Place, outcome: Outcome) -> Outcome:
    """Without secrets. They go before the text is cut to the limit, which could split one."""
    output = outcome.output
    text, changed, data, printed = place.secrets.mask(
        [outcome.text, outcome.changed, outcome.data, output and output.text]
    )
    return outcome.but(
        text=clip(text),
        changed=tuple(map(clip, changed)),
        data=data,
        output=output and output.but(text=printed),
    )


def clip(text: str, limit: int = RESULT_CHARS) -> str:
    """Valid UTF-8 of at most `limit` bytes. The end stays, since that is where the advice is."""
    data = text.encode(errors="replace")
    if len(data) > limit:
        half = limit // 2 - 20
        data = data[:half] + b"\n[... cut ...]\n" + data[-half:]
    return data.decode(errors="ignore")
