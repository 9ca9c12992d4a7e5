"""Merges a folder's sources into a few translation units.

Even with a precompiled header, a file spends seconds on torch's templates before its own code.
Files in one unit spend them once.
"""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from batchrules._build import toolchain

Unit = tuple[Path, ...]

_MOST_FILES = 6  # an edit compiles its whole unit again
_AUTOGRAD_HEADER, _AUTOGRAD_COST = "#include <torch/csrc/autograd/", 30_000
_OPENING, _CLOSING = "\nnamespace {\n", "\n}  // namespace\n"
_ENDS_WITH_CLOSING = re.compile(re.escape(_CLOSING) + r"\}  // namespace [\w:]+\n\Z")


def plan(sources: Iterable[Path]) -> list[Unit]:
    """Groups the sources so that no file of a unit can see the private names of another.

    A file that ends with its only anonymous namespace gets a namespace of its own inside that. Any
    other file needs its private names further down, so it can only be the last of a unit.
    """
    units: list[Unit] = []
    by_folder = sorted(sources, key=lambda source: (source.parent, source.name))
    for _, group in itertools.groupby(by_folder, lambda source: source.parent):
        files = list(group)
        enclosed = [f for f in files if not toolchain.is_kernel(f) and _is_enclosed(_text(f))]
        others = [f for f in files if f not in enclosed]
        merged = enclosed + others[:1]
        count = -(-len(merged) // _MOST_FILES)
        units += [tuple(merged[i::count]) for i in range(count)]
        units += [(source,) for source in others[1:]]
    return units


def cost(unit: Unit) -> int:
    """Guesses the time to compile a unit, in characters of source."""
    texts = list(map(_text, unit))
    return sum(map(len, texts)) + _AUTOGRAD_COST * any(_AUTOGRAD_HEADER in text for text in texts)


def merged_text(unit: Unit) -> str:
    """Joins a unit's sources. Errors and `__FILE__` still name each source and its own lines."""
    parts = []
    for i, source in enumerate(unit):
        text = _text(source)
        if _is_enclosed(text):
            text = text.replace(_OPENING, f"\nnamespace {{ namespace file{i} {{\n")
            text = text.replace(_CLOSING, "\n}}\n")
        path = re.sub(r'["\\]', r"\\\g<0>", str(source))
        parts.append(f'#line 1 "{path}"\n{text}\n')
    return "".join(parts)


def _text(source: Path) -> str:
    return source.read_text(encoding="utf-8")


def _is_enclosed(text: str) -> bool:
    once = text.count(_OPENING) == text.count(_CLOSING) == 1
    return once and bool(_ENDS_WITH_CLOSING.search(text))
