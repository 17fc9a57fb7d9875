"""Reading the web, as it is asked of a host."""

from typing import Literal

from holon.records import Record


class FetchPage(Record):
    op: Literal["fetch_page"] = "fetch_page"
    url: str


class SearchWeb(Record):
    op: Literal["search_web"] = "search_web"
    query: str


Queries = FetchPage | SearchWeb
