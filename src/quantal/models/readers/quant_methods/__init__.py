"""One module for each family of `quant_method`s. Each turns a layer's stored tensors into a TensorRecord.

They only rearrange bytes and combine scales. The engine computes the values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from quantal.errors import QuantalError
from quantal.models.tensor_records import RawTensor, TensorRecord


@dataclass
class StoredWeight:
    """A tensor that may hold a weight's codes, with access to the other tensors of its module."""

    name: str
    tensors: Mapping[str, RawTensor]
    parameter_names: set[str] = field(default_factory=set)  # The tensors that the decoder has used.

    def __post_init__(self) -> None:
        self.codes = self.tensors[self.name]
        self.module, _, self.leaf = self.name.rpartition(".")
        self.prefix = self.name.removesuffix(self.leaf)

    def has_parameter(self, *leaves: str) -> bool:
        return not self.tensors.keys().isdisjoint([self.prefix + leaf for leaf in leaves])

    def find_parameter(self, *leaves: str) -> RawTensor | None:
        """The first of these tensors that the module has, which is marked as used."""
        for leaf in leaves:
            if (name := self.prefix + leaf) in self.tensors:
                self.parameter_names.add(name)
                return self.tensors[name]
        return None

    def get_parameter(
        self, leaf: str, dtypes: tuple[str, ...] | None = None, shape: tuple[int, ...] | None = None
    ) -> RawTensor:
        """Like `find_parameter`, but raises if the tensor is missing or has another dtype or shape."""
        if (raw := self.find_parameter(leaf)) is None:
            raise QuantalError(
                f"Its {self.prefix + leaf!r} is missing. Load the directory that holds all shards and their index."
            )
        return check_tensor(raw, leaf, dtypes, shape)


def check_tensor(
    raw: RawTensor, leaf: str, dtypes: tuple[str, ...] | None = None, shape: tuple[int, ...] | None = None
) -> RawTensor:
    """Return `raw` if it has one of `dtypes` and `shape`, in which -1 matches any positive extent."""
    if dtypes and raw.dtype not in dtypes:
        raise create_mismatch_error(f"Its {leaf} has dtype {raw.dtype}, expected {' or '.join(dtypes)}")
    if shape is not None and (len(shape) != len(raw.shape) or not all(map(_matches_extent, raw.shape, shape))):
        expected_text = ", ".join("*" if extent == -1 else str(extent) for extent in shape)
        raise create_mismatch_error(f"Its {leaf} has shape {list(raw.shape)}, expected [{expected_text}]")
    return raw


def _matches_extent(actual: int, expected: int) -> bool:
    return actual > 0 and expected in (-1, actual)


def create_mismatch_error(cause: str) -> QuantalError:
    return QuantalError(f"{cause}. Check that config.json belongs to these weights.")


def create_unsupported_error(description: str) -> QuantalError:
    return QuantalError(f"It is {description}, which Quantal does not decode. Use the library that wrote it.")


class Decoder(NamedTuple):
    """A method's two steps, bound to one quantization config."""

    holds_codes: Callable[[StoredWeight], bool]
    create_record: Callable[[StoredWeight], TensorRecord]
