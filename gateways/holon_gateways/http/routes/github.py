"""Taking a GitHub issue to a pull request."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from holon_bus.github import solving
from holon_gateways.http.bodies import Name, Strict
from holon_gateways.http.gateway import CONTROL, Holon

router = APIRouter(tags=["github"])

Short = Annotated[str, Field(min_length=1, max_length=500)]


class Solve(Strict):
    issue: Short = Field(description="Its URL, owner/name#12, or its number.")
    repo: Short | None = Field(None, description="For an issue that is given by number.")
    base: Short | None = None
    workspace: Name | None = Field(None, description="A checkout. Default: Holon's own clone.")
    follow: bool = Field(False, description="Keep the item open until the PR is merged or closed.")


@router.post(CONTROL + "/solve")
async def solve(holon: Holon, agent_id: str, body: Solve) -> solving.Solving:
    """The reply's `message_id` names a run."""
    return await solving.solve(holon, agent_id, **dict(body))
