"""Faults that show only on another Python than the one that runs the tests."""

import ast
import re

from release.regenerate import ROOT

SOURCES = [*ROOT.glob("holon/**/*.py"), *ROOT.glob("[!.]*/holon_*/**/*.py")]


def shadowed(source):
    """Yield the line of each annotation that uses a name which its own class defines later.

    From Python 3.14 an annotation is evaluated when it is read. In a class with a method `list`,
    `list[str]` then means that method, wherever it stands.
    """
    for owner in ast.walk(ast.parse(source)):
        if not isinstance(owner, ast.ClassDef):
            continue
        defined, annotations = {}, []
        for place, member in enumerate(owner.body):
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                defined[member.name] = place
                taken = [a.annotation for a in ast.walk(member.args) if isinstance(a, ast.arg)]
                annotations += [(place, one) for one in (*taken, member.returns) if one]
            elif isinstance(member, ast.AnnAssign):
                defined |= {ast.unparse(member.target): place} if member.value else {}
                annotations.append((place, member.annotation))
            elif isinstance(member, ast.Assign):
                defined |= {ast.unparse(target): place for target in member.targets}
        for place, annotation in annotations:
            for node in ast.walk(annotation):
                if isinstance(node, ast.Name) and defined.get(node.id, -1) >= place:
                    yield node.lineno


def test_no_annotation_uses_a_name_that_its_class_shadows():
    assert list(shadowed("class Agents:\n  def list(self) -> list[str]: ...")) == [2]
    assert len(SOURCES) > 100
    assert [f"{file}:{line}" for file in SOURCES for line in shadowed(file.read_bytes())] == []


def test_no_pattern_repeats_a_group_possessively():
    """Debian 12's Python 3.11.2 matches `(?:x)*+` wrongly. `(?>(?:x)*)` means the same."""
    assert [file for file in SOURCES if re.search(rb"\)[*+?]\+", file.read_bytes())] == []
