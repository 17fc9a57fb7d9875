import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holon.domain.records import HolonError
from holon.domain.text import safe
from holon.setup.parsing import ParsedSetup
from holon.setup.writing import as_toml


def problems(text):
    with pytest.raises(HolonError) as refusal:
        ParsedSetup(text, "team.toml").require_no_problems()
    assert refusal.value.code == "invalid"
    return {int(n): said for n, said in re.findall(r"line (\d+): (.*)", refusal.value.hint)}


def values(text):
    parsed = ParsedSetup(text, "team.toml")
    parsed.require_no_problems()
    return [entry.values for entry in parsed.entries]


def test_all_problems_come_at_once_with_their_lines_and_suggestions():
    found = problems("""\
[agent.reviewer]
[agents.a]
templat = "x"
[agents.a.policy]
sandbx = "off"
rules = [
    { tool = "GitPush", action = "ask" },
    { tool = "GitPush", action = "ask", mach = "*" },
]
budget.usd_per_dya = 1
[subscriptions.s]
resource = 12
open-work-item = "x"
[timers.t]
cron = "* * * * *"
[timers."two words"]
""")
    meant = {n: re.search(r"Did you mean (\w+)", said) for n, said in found.items()}
    assert {n: near and near[1] for n, near in meant.items()} == {
        1: "agents",
        3: "template",
        5: "sandbox",
        8: "match",
        10: "usd_per_day",
        12: None,
        13: "open_work_item",
        14: None,
        16: None,
    }
    assert "timers.t.summary" in found[14]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("[[agents]]\nname = 'a'", 1),
        ("[agents]\n\ntemplate = 'x'", 3),
        ("[agents.a]\n[agents.A]", 2),
        ("[agents.a]\n[agents.a]", 2),
        ("[agents.a]\nrole = '''never ends\n", 2),
        ("[agents.a]\nstopped = 'no'", 2),
        ("[timers.t]\nsummary = 'x'\nevery_ms = true", 3),
        ("[timers.t]\nsummary = 'x'\nat = 2030-01-31", 3),
        ("[subscriptions.s]\nresource = 'x'\nmatch = { day = 2030-01-31 }", 3),
        ('[mcp.m]\ncommand = "it\'s"', 2),
    ],
)
def test_a_wrong_shape_names_its_line(text, line):
    assert list(problems(text)) == [line]


def test_a_time_in_a_local_form_is_refused_with_the_form_to_use():
    assert "2030-01-31T09:00" in problems("[timers.t]\nsummary = 'x'\nat = '04/03/2030 09:00'")[3]


def test_an_empty_file_is_refused_and_one_of_comments_is_not():
    assert problems("\ufeff\n") == {} and values("# Nothing.") == []


def test_smart_quotes_are_named():
    assert "quotation mark" in problems("[agents.a]\ntemplate = \u201cx\u201d")[2]


@pytest.mark.parametrize(
    "table",
    [
        "[sources.s]\nkind = 'github'\nsecret = 'hunter2hunter2'",
        "[channels.c]\nkind = 'slack'\ncredential = 'xoxb-1-hunter2hunter2'",
        "[channels.c]\nkind = 'telegram'\ncredential = '1234567:hunter2hunter2hunter2'",
        "[channels.c]\nkind = 'slack'\ntoken = 'hunter2hunter2'",
    ],
)
def test_a_secret_is_refused_and_not_repeated(table):
    assert "hunter2" not in problems(table)[3]


@pytest.mark.parametrize("match", ["{ a.b = false }", '{ "a.b" = false }', "'{\"a.b\": false}'"])
def test_a_match_is_the_same_however_it_is_written(match):
    (table,) = values(f"[subscriptions.s]\nresource = 'x'\nmatch = {match}")
    assert table.match == {"a.b": False}


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_mark_and_other_line_ends_change_nothing(line_end):
    text = "[agents.a]\nrole = '''\none\ntwo'''\n"
    assert values("\ufeff" + text.replace("\n", line_end)) == values(text)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text(st.sampled_from("a \"'\\\n\r\t#\x00\x1b\x7f\x85\u202e\u2028é\U0001f600")))
def test_any_text_is_written_so_that_it_reads_back_from_a_terminal(text):
    tables = {"mcp": {"m": {"role": text, "env": {text: text}, "command": [text] * 9}}}
    written = safe(as_toml(tables))
    assert tomllib.loads(written) == tables
    ParsedSetup(written, "")
