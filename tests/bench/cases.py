"""The cases that zoo.py has written."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from contest import Arrays


@dataclass
class Case:
    name: str
    model: str
    arrays: Path

    def inputs(self) -> Arrays:
        return dict(np.load(self.arrays))


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where zoo.py has written")
    parser.add_argument("names", nargs="*", help="only the cases with one of these in the name")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def chosen(arguments: argparse.Namespace) -> list[Case]:
    cases = []
    for file in sorted(arguments.folder.glob("*.json")):
        if not arguments.names or any(name in file.stem for name in arguments.names):
            paths = json.loads(file.read_text())
            cases.append(Case(file.stem, paths["model"], file.parent / paths["inputs"]))
    if not cases:
        raise SystemExit(f"there is no such case in {arguments.folder}: see zoo.py")
    return cases
