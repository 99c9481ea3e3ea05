"""The fast path of an operator that is not elementwise, for one NumPy array as its only input and no `to` or `out`."""

from __future__ import annotations

from collections.abc import Callable
from operator import call, itemgetter
from typing import Any

from numpy.typing import NDArray

from quantal.caches import BoundedCache
from quantal.dispatch.call import Call, Operator
from quantal.dispatch.dispatcher import find_prepared_call, flatten_arguments
from quantal.dispatch.prepared_call import PreparedCall

# The allocators of the slots after the input's, and each kernel with a function that selects its arrays.
type _Entry = tuple[PreparedCall, list[Callable[[], Any]], list[tuple[Callable[..., int], Any]]]
_entries: BoundedCache[_Entry] = BoundedCache(512)


def run_on_array(operator: Operator, x: NDArray[Any]) -> tuple[PreparedCall, list[Any]] | None:
    """Return the call and its arrays by slot, or None if it needs the general path."""
    key = operator, x.dtype, x.shape, x.strides
    if (entry := _entries[key] or _create_entry(key, operator, x)) is None:
        return None
    prepared, allocators, launches = entry
    arrays = [x, *map(call, allocators)]
    for kernel, select_arrays in launches:
        if kernel(*select_arrays(arrays)):
            return None
    return prepared, arrays


def _create_entry(key: object, operator: Operator, x: NDArray[Any]) -> _Entry | None:
    prepared = find_prepared_call(Call(operator, (x,)), flatten_arguments(operator, (x,), None, None)[0])
    if prepared.depends_on_values:
        return None
    launches = [(launch.kernel, _create_selector(*launch.positions)) for launch in prepared.launches]
    entry = prepared, [prepared.allocate_output, *prepared.buffer_factories], launches
    return _entries.put(key, entry) if prepared.is_cacheable else entry


def _create_selector(first: int, *others: int) -> Any:
    return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
