"""Tools that read the web, from the agent's host."""

from pydantic import Field

from holon.step import Step
from holon.tools.tool import Answer, Tool, ask_host
from holon.web import FetchPage, SearchWeb


class WebTool(Tool):
    family = "web"
    only_reads = True
    brings_outside = True


class WebFetch(WebTool):
    """Read a web page, PDF, JSON or text at a URL. No JavaScript is run."""

    url: str = Field(max_length=8000)
    max_chars: int | None = Field(None, ge=1, lt=2**62)
    offset: int = Field(0, ge=0, lt=2**62, description="Where to read on.")

    def run(self, step: Step) -> Answer:
        return ask_host(step, FetchPage(**self.model_dump(exclude_none=True)))


class WebSearch(WebTool):
    """Search the web for titles, URLs and snippets."""

    query: str = Field(max_length=400)
    max_results: int | None = Field(None, ge=1, lt=2**62)

    def run(self, step: Step) -> Answer:
        return ask_host(step, SearchWeb(**self.model_dump(exclude_none=True)))


TOOLS: tuple[type[Tool], ...] = (WebFetch, WebSearch)
