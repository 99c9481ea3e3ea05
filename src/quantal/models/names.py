"""Tensor names: deduplication, and selection by pattern."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from quantal.errors import QuantalError


class NameAllocator:
    """Allocates unique names. The first claim of a name returns it, and later claims append #2, #3 and so on.

    >>> names = NameAllocator(reserved=["w#2"])
    >>> [names.claim(name) for name in ("w", "w", "w#2", "")]
    ['w', 'w#3', 'w#2', '#1']
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)  # A reserved name is never generated, but may be claimed.
        self._counts = {"": 0}

    def claim(self, name: str) -> str:
        if name not in self._counts:
            self._counts[name] = 1
            self._taken.add(name)
            return name
        numbered = name
        while numbered in self._taken or not numbered:
            self._counts[name] += 1
            numbered = f"{name}#{self._counts[name]}"
        self._taken.add(numbered)
        self._counts[numbered] = 1
        return numbered


def match_names(names: Collection[str], patterns: Iterable[str], kind: str) -> set[str]:
    """The names that match a shell pattern, as a whole or in consecutive dot-separated components.

    >>> match_names(["layers.1.mlp.weight", "layers.11.mlp.weight"], ["layers.1"], "layer")
    {'layers.1.mlp.weight'}
    """
    matched: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if name == pattern or fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:  # A typo would otherwise be ignored.
            raise QuantalError(f"The pattern {pattern!r} matches no {kind}. `quantal inspect` lists the names.")
        matched |= matches
    return matched
