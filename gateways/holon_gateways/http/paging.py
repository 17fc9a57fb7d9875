"""The parameters that every list takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query

from holon_bus.client.sender import BadCursorError

T = TypeVar("T")
MOST = 10_000
Limit = Annotated[int, Query(ge=1, le=MOST)]
Cursor = Annotated[str | None, Query(description="What names the last row of the page before.")]


@dataclass(frozen=True)
class Paging:
    """For a list that is read whole, from a host or from the settings."""

    limit: int
    cursor: str | None

    def of(self, rows: Sequence[T], name: Callable[[T], str]) -> list[T]:
        start = 0
        if self.cursor is not None:
            # Of two with one name the later counts, so that paging always ends.
            ends = {name(row): end for end, row in enumerate(rows, 1)}
            if (start := ends.get(self.cursor, 0)) == 0:
                raise BadCursorError
        return list(rows[start : start + self.limit])


async def _paging(limit: Limit = MOST, cursor: Cursor = None) -> Paging:
    return Paging(limit, cursor)


Page = Annotated[Paging, Depends(_paging)]
