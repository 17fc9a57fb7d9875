"""Rewrite the snapshots of the public surface, and the pages of docs/reference."""

import argparse
import sys
from pathlib import Path

from release import references, shapes, surfaces

ROOT = Path(__file__).parents[2]
SNAPSHOTS, REFERENCES = Path(__file__).with_name("snapshots"), ROOT / "docs" / "reference"


def breaks(snapshots=SNAPSHOTS):
    return [
        f"{file.stem}: {one}"
        for file in sorted(snapshots.glob("*.json"))
        for one in shapes.breaks(file.read_text(), shapes.dump(surfaces.current()[file.stem]))
    ]


def regenerate(force, snapshots=SNAPSHOTS, pages=REFERENCES):
    if (found := breaks(snapshots)) and not force:
        hint = "Put it back. If it was never released, or has a tested migration, use --force."
        sys.exit("\n".join([*found, f"That would break users, so nothing was written. {hint}"]))
    snapshots.mkdir(exist_ok=True)
    for name, surface in surfaces.current().items():
        (snapshots / f"{name}.json").write_text(shapes.dump(surface))
    for name, text in references.pages(surfaces.current()).items():
        (pages / f"{name}.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/surface", description=__doc__)
    parser.add_argument("--force", action="store_true", help="drop what is gone from the snapshots")
    regenerate(parser.parse_args().force)
