"""The commands' output: tables, JSON, sizes and progress bars. Control characters from files are escaped."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

# TFLite's converter concatenates the names of fused operators, and the longest name sets a column's width.
MAX_NAME_WIDTH = 72


def escape_control_characters(text: str) -> str:
    r"""Replace each unprintable character by its Python escape sequence.

    >>> print(escape_control_characters("é[b]\x1b[2J\n"))
    é[b]\x1b[2J\n
    """
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten_name(name: str) -> str:
    half = (MAX_NAME_WIDTH - 3) // 2
    return name if len(name) <= MAX_NAME_WIDTH else f"{name[:half]}...{name[-half:]}"


def print_line(line: str = "") -> None:
    print(escape_control_characters(line))


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    """Print `rows` under `headers`. The columns named in `numeric` are right-aligned, and None is an empty cell."""
    from tabulate import tabulate

    cells = [["" if cell is None else escape_control_characters(str(cell)) for cell in row] for row in rows]
    alignments = ["right" if header in numeric else "left" for header in headers] if rows else None
    print(tabulate(cells, headers, disable_numparse=True, colalign=alignments))


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def to_json_number(number: float) -> float | None:
    """Return None for an infinity or NaN, which JSON cannot represent."""
    return number if math.isfinite(number) else None


def to_json_value(value: Any) -> Any:
    """Convert nested mappings, sequences and numbers to JSON's types. Bytes are summarized by their length.

    >>> to_json_value({"stride": (1, 2), "limit": math.inf, "data": b"ab"})
    {'stride': [1, 2], 'limit': None, 'data': '<2 bytes>'}
    """
    match value:
        case str() | int() | None:
            return value
        case float():
            return to_json_number(value)
        case bytes():
            return f"<{len(value):,} bytes>"
        case Mapping():
            return {key: to_json_value(item) for key, item in value.items()}
    return list(map(to_json_value, value))


def format_size(nbytes: int) -> str:
    """Format a byte count with a decimal unit.

    >>> format_size(999), format_size(999_999), format_size(162_800_000)
    ('999 bytes', '1.0 MB', '162.8 MB')
    """
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= 0.99995 * size:  # The next smaller unit would round to 1000.0.
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} bytes"


def create_progress_bar(total_bytes: int) -> Any:
    """Return a tqdm bar that appears only on a terminal, and only after 0.5 seconds."""
    from tqdm import tqdm

    is_terminal = sys.stderr is not None and sys.stderr.isatty()  # It is None if the descriptor is closed.
    return tqdm(total=total_bytes, unit="B", unit_scale=True, delay=0.5, leave=False, disable=not is_terminal)
