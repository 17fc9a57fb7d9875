"""A syntax error names what pasting from a web page or a word processor has put in the text."""

import pytest

from holon.config import policy_toml
from holon.domain.records import HolonError
from holon.setup.parsing import ParsedSetup


@pytest.mark.parametrize("read", [policy_toml.parse, lambda text: ParsedSetup(text, "team.toml")])
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('# Ours\nsandbox =\u00a0"off"\n', "no-break space"),
        ("# Ours\r\nsandbox = \u201coff\u201d\r\n", "quotation mark"),
        ('\n```toml\nsandbox = "off"\n```\n', "Markdown"),
        ("\nbudget = {\n  usd_per_day = 5\n}\n", "one line"),
    ],
)
def test_the_cause_is_named_with_its_line(read, text, named):
    with pytest.raises(HolonError) as refusal:
        read(text)
    assert refusal.value.code == "invalid"
    assert named in str(refusal.value) and "line 2" in str(refusal.value)
