"""Marks text from outside in a tool result, so that the model sees where it starts and ends."""

import html
import re

from holon.text import headline

_TAG = re.compile(r"<(?=\s*+/?\s*+external_evidence)", re.IGNORECASE)


def evidence(source: str, text: str) -> str:
    """The text cannot close the tag, and keeps its size."""
    opening = f'<external_evidence source="{html.escape(headline(source, 200))}">'
    return f"{opening}\n{_TAG.sub('[', text)}\n</external_evidence>"
