"""A least-recently-used cache whose hits cost one dict lookup."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any


class BoundedCache[T](dict[Any, T]):
    """Holds at most `capacity` entries in two generations. Threads may share it.

    The dict itself is the current generation. When it is half the capacity, it replaces the previous generation, whose
    entries are evicted. A hit in the previous generation moves the entry to the current one.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._previous: dict[Any, T] = {}

    if not TYPE_CHECKING:
        get = dict.__getitem__  # Unlike dict.get, it calls __missing__.

    def __missing__(self, key: object) -> T | None:
        value = self._previous.pop(key, None)
        return None if value is None else self.put(key, value)

    def put(self, key: object, value: T) -> T:
        """Store `value`, which must not be None, and return it."""
        if len(self) >= self.capacity // 2:
            self._previous = self.copy()
            super().clear()
        self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self._previous = {}
