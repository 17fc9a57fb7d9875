"""Memory search, and the references that name what it finds."""

from typing import Literal

from holon.records import Record


def message_ref(address: int, message_id: str) -> str:
    return f"message:{address}:{message_id}"


def result_ref(address: int, call_id: str) -> str:
    """`address` is that of the commit with the reply that made the call."""
    return f"result:{address}:{call_id}"


class SearchMemory(Record):
    op: Literal["search_memory"] = "search_memory"
    query: str
    limit: int = 10


class OpenMemory(Record):
    op: Literal["open_memory"] = "open_memory"
    source_ref: str
    offset: int = 0


Queries = SearchMemory | OpenMemory
