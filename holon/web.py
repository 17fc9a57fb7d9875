"""Reading the web, as it is asked of a host."""

from typing import Literal

from holon.records import Record


class FetchPage(Record):
    op: Literal["fetch_page"] = "fetch_page"
    url: str
    offset: int = 0
    """In characters of the page's text."""
    max_chars: int = 12_000


class SearchWeb(Record):
    op: Literal["search_web"] = "search_web"
    query: str
    max_results: int = 6


Queries = FetchPage | SearchWeb
