"""Reads a tensor from a text file: hexadecimal words as `$readmemh` reads them, or decimal numbers."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError

TEXT_SUFFIXES = (".hex", ".mem", ".memh", ".csv", ".txt")
_COMMENT = re.compile(r"(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_HEX_WORD = re.compile(r"@?(?:0x)?[0-9a-f][0-9a-f_]*", re.IGNORECASE)
_UNPADDED_DECIMAL = re.compile(r"0|[1-9][0-9]*")


def read_text_array(path: Path, like: NDArray[Any]) -> NDArray[Any]:
    """The elements in the shape of `like`. Hexadecimal ones have its type, and decimal ones may have a wider type."""
    data, suffix = path.read_bytes(), path.suffix.lower()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = data.decode(encoding, errors="replace").replace("\r", "\n")
    words = _COMMENT.sub(" ", text).replace(",", " ").split()
    is_decimal = _is_decimal(path, words, like) if suffix == ".txt" else suffix == ".csv"
    array = (_parse_decimal if is_decimal else _parse_hex)(path, words, like)
    if array.size != like.size:
        raise QuantalError(
            f"{str(path)!r} has {array.size} words, but {describe_tensor(like)} has {like.size} elements."
        )
    return array.reshape(like.shape)


def describe_tensor(array: NDArray[Any]) -> str:
    return f"the tensor, {array.dtype} of shape {array.shape},"


def _is_decimal(path: Path, words: Sequence[str], like: NDArray[Any]) -> bool:
    """Raises QuantalError if the words are valid in both bases, with different values."""
    if any("-" in word or "." in word for word in words):
        return True
    if not all(map(_UNPADDED_DECIMAL.fullmatch, words)):
        return False
    if 1 < (max_length := max(map(len, words), default=0)) <= 2 * like.itemsize:
        raise QuantalError(
            f"The numbers in {str(path)!r} may be decimal or hexadecimal. Change its suffix to .csv or .hex."
        )
    return max_length > 1 or like.dtype.kind == "f"


def _parse_decimal(path: Path, words: Sequence[str], like: NDArray[Any]) -> NDArray[Any]:
    """`np.savetxt` writes integers as floats by default, so whole floats are codes."""
    try:
        if like.dtype.kind == "f":
            return np.array(words, like.dtype)
        if all(word.lstrip("+-").isdecimal() for word in words):
            return np.array(words, np.int64)
        values = np.array(words, np.float64)
    except (ValueError, OverflowError) as error:
        raise QuantalError(f"Cannot read {str(path)!r} as decimal numbers: {error!s:.120}") from None
    if (is_invalid := (values != np.trunc(values)) | (np.abs(values) > 2**53)).any():
        raise QuantalError(f"{str(path)!r} holds {values[is_invalid][0]}, but {describe_tensor(like)} holds integers.")
    return values.astype(np.int64)


def _parse_hex(path: Path, words: Sequence[str], like: NDArray[Any]) -> NDArray[Any]:
    """Words and @addresses. Addresses count from the lowest one."""
    memory, address, word_count, bit_count = dict[int, int](), 0, 0, 8 * like.itemsize
    for word in words:
        if not _HEX_WORD.fullmatch(word):
            reason = "is not an unsigned hexadecimal number. Write each element's bits, in two's complement"
            reason = "has unknown bits" if re.fullmatch(r"[0-9a-fxz_]+", word, re.IGNORECASE) else reason
            raise QuantalError(f"Word {word_count} of {str(path)!r} is {word!r:.40}, which {reason}.")
        value = int(word.removeprefix("@").replace("_", ""), 16)
        if word.startswith("@"):
            address = value
            continue
        # A negative element may be sign-extended, as C's printf("%02x") extends it to an int.
        width = value.bit_length()
        is_negative = like.dtype.kind == "i" and width in (16, 32, 64) and 2**width - value <= 2 ** (bit_count - 1)
        if width > bit_count and not is_negative:
            raise QuantalError(
                f"Word {word_count} of {str(path)!r} is {word!r:.40}, which has {width} bits, "
                f"but an element of {describe_tensor(like)} has {bit_count}."
            )
        memory[address] = value % 2**bit_count
        address, word_count = address + 1, word_count + 1
    if memory and len(memory) == like.size != (span := max(memory) - min(memory) + 1):
        raise QuantalError(
            f"The addresses in {str(path)!r} span {span} words, but {describe_tensor(like)} has {like.size}."
        )
    return np.array([memory[address] for address in sorted(memory)], f"u{like.itemsize}").view(like.dtype)
