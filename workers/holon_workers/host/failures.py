"""Puts what went wrong into words for the model, and keeps those within the limit."""

from holon.jobs import RESULT_CHARS, Outcome
from holon.records import HolonError

EXPECTED = (HolonError, OSError, UnicodeError)
"""What bad input and an unwilling file system raise. Anything else is a bug."""


def failure(error: Exception) -> Outcome:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return Outcome(ok=False, text=clip(text))


def clip(text: str, limit: int = RESULT_CHARS) -> str:
    """Valid UTF-8 of at most `limit` bytes. The end stays, since that is where the advice is."""
    data = text.encode(errors="replace")
    if len(data) > limit:
        half = limit // 2 - 20
        data = data[:half] + b"\n[... cut ...]\n" + data[-half:]
    return data.decode(errors="ignore")
