"""The lowering of `quantize` and `requantize` to a BlockFormat."""

from __future__ import annotations

import math
from functools import lru_cache

from quantal.dispatch.lowering import Lowering
from quantal.dispatch.signature import ParamsOperand, TensorOperand
from quantal.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from quantal.errors import QuantalError
from quantal.formulas.block_formats import BLOCK_CODECS
from quantal.formulas.block_formats.base import EncodableCodec
from quantal.formulas.codec import decode
from quantal.formulas.storage import decode_element, get_input_storage
from quantal.graph.expr import clip, is_nan, where
from quantal.graph.program import read_input
from quantal.graph.templates.block_map import BlockBuilder, BlockMap, BlockProgram
from quantal.params import BlockFormat


def lower_block_encoding(lowering: Lowering, x: TensorOperand, **options: object) -> TensorOperand:
    """Encode `x` in the BlockFormat `lowering.to`. Each of `options` must be None."""
    assert isinstance(lowering.to, ParamsOperand) and isinstance(lowering.to.scheme, BlockFormat)
    codec = lowering.to.scheme.codec
    if not isinstance(codec, EncodableCodec):
        names = ", ".join(name for name, other in BLOCK_CODECS.items() if isinstance(other, EncodableCodec))
        raise QuantalError(f"to is {lowering.to.scheme}, which can only be decoded. Pass one of {names}.")
    for name, value in options.items():
        if value is not None:
            raise QuantalError(f"{name} is {value!r}, but {codec.name} has a single encoder. Omit {name}.")
    if not x.shape or x.shape[-1] % codec.block_size:
        raise QuantalError(
            f"x has shape {x.shape}, but {codec.name} needs a last axis that is a multiple of {codec.block_size}. "
            "Pad or reshape x, or use a qt.QParams with block=."
        )
    output = lowering.create_output(x.shape, lowering.to)
    if x.quantization or x.dtype not in (FLOAT32, FLOAT16, BFLOAT16) or not x.data.layout.is_contiguous:
        x, source = lowering.create_temporary(x.shape, FLOAT32), x
        lowering.launch_elementwise(lambda tensor, to: decode(tensor), [source], x)
    template = BlockMap(_trace_encoder(codec, x.dtype), math.prod(x.shape) // codec.block_size)
    lowering.launch_template(template, x.data, output.data)
    return output


@lru_cache(maxsize=64)
def _trace_encoder(codec: EncodableCodec, input_dtype: DType) -> BlockProgram:
    storage, builder = get_input_storage(input_dtype), BlockBuilder(codec.block_size)
    value = decode_element(read_input(0, storage), input_dtype)
    finite_value = clip(where(is_nan(value), 0, value), -codec.max_magnitude, codec.max_magnitude)
    codec.encode(builder, builder.values)
    return BlockProgram(storage, finite_value, builder.values, builder.arrays, builder.statements, codec.block_bytes)
