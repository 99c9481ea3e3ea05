"""Errors that a change of options fixes. The library formats the options as parameters, and the command as flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from quantal.errors import QuantalError


class OptionError(QuantalError):
    """`changes` maps each parameter to the value that works, or to None if it must be omitted.

    >>> print(OptionError("The groups do not divide the rows.", group_size=32, method=None))
    The groups do not divide the rows. Pass group_size=32, and omit method.
    """

    def __init__(self, cause: str, **changes: Any) -> None:
        self.cause, self.changes = cause, changes
        super().__init__(self.format_message(lambda name, value: name if value is None else f"{name}={value!r}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantalError, self.args

    def format_message(self, format_option: Callable[[str, Any], str]) -> str:
        suggestion = ", and ".join(
            f"{'omit' if value is None else 'pass'} {format_option(name, value)}"
            for name, value in self.changes.items()
        )
        return f"{self.cause} {suggestion[0].upper()}{suggestion[1:]}."
