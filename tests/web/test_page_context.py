"""The helpers that templates use."""

import pytest

from holon_web.page_context import gist


@pytest.mark.parametrize(
    ("markdown", "shown"),
    [
        ("[totals.py](src/totals.py) rounds **once**.", "totals.py rounds once."),
        ("See ![the chart](a.png) and [`b`](https://example.org/b).", "See the chart and b."),
        ("It calls `hooks[name](event)`.", "It calls hooks[name](event)."),
    ],
)
def test_a_gist_has_a_links_text_and_not_its_markup(markdown, shown):
    assert gist(markdown) == shown
