"""fp8 and fp4 codes: the `fp8` method and its variants, ModelOpt, and gpt-oss's MXFP4."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import get_numpy_dtype
from quantal.models.configs import Config, parse_size
from quantal.models.readers.quant_methods import (
    Decoder,
    StoredWeight,
    check_tensor,
    create_mismatch_error,
    create_unsupported_error,
)
from quantal.models.tensor_records import FLOATS, LazyQParams, RawTensor, TensorRecord
from quantal.params import compute_grid_shape

type Block = tuple[int, ...]

FP4, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"
FP8_DTYPES = (E4M3, "float8_e5m2")
DEFAULT_FP8_BLOCK = (128, 128)
MX_GROUP_SIZE, NVFP4_GROUP_SIZE = 32, 16
WEIGHT_SCALE_NAMES = ("scale", "qscale_weight", "scale_weight")  # DeepSeek's, Mistral's and ComfyUI's.


class Granularity(NamedTuple):
    grid: tuple[int, ...]
    axis: int | None
    block: Block | None


def parse_block(sizes: object) -> Block | None:
    """A block shape in a config: [128, 128] or "128x128"."""
    sizes = sizes.split("x") if isinstance(sizes, str) else sizes
    block = tuple(map(parse_size, sizes)) if isinstance(sizes, list) else ()
    return block if len(block) == 2 and all(block) else None


@lru_cache(maxsize=256)  # Layers repeat a few shapes.
def match_granularity(shape: tuple[int, ...], scale_shape: tuple[int, ...], block: Block | None) -> Granularity | None:
    """How scales cover `shape` in blocks of the last two axes, or if `block` is None, by tensor, matrix or row."""
    if len(shape) < 2 or 0 in shape:
        return None
    batch = (1,) * (len(shape) - 2)
    for candidate in [block] if block else [(1, shape[-1]), shape[-2:]]:
        full_block = tuple(map(min, shape, (*batch, *candidate)))
        grid = compute_grid_shape(shape, full_block)
        if math.prod(scale_shape) == 1 and (block is None or scale_shape == grid):
            return Granularity((), None, None)
        is_squeezed = block is None and grid == (*scale_shape, *[1] * (len(grid) - len(scale_shape)))
        if scale_shape == grid or is_squeezed:
            return (
                Granularity(grid[:1], 0, None) if full_block == (1, shape[-1]) else Granularity(grid, None, full_block)
            )
    return None


def decode_scale_bytes(
    scale: RawTensor,
    dtype: str,
    tensor_scale: RawTensor | None = None,
    combine: Callable[[Any, Any], NDArray[Any]] = np.multiply,
) -> RawTensor:
    """Scales stored as the bits of the 8-bit float `dtype`, as float32, combined with a scale for the whole tensor."""
    check_tensor(scale, "scale tensor", ("uint8", dtype))
    if tensor_scale and (tensor_scale.size != 1 or tensor_scale.dtype not in FLOATS):
        raise create_mismatch_error(
            f"Its global scale is {tensor_scale.dtype} {list(tensor_scale.shape)}, expected a float scalar"
        )

    def compute_scales() -> NDArray[Any]:
        with np.errstate(all="ignore"):
            table = np.arange(256, dtype=np.uint8).view(get_numpy_dtype(dtype)).astype(np.float32)
            if tensor_scale:
                table = combine(table, tensor_scale.read_array().astype(np.float32).reshape(()))
        return table[scale.fetch()]

    nbytes = scale.nbytes + (tensor_scale.nbytes if tensor_scale else 0)
    return RawTensor.from_callable("float32", scale.shape, nbytes, compute_scales)


def view_as_fp4(codes: RawTensor) -> RawTensor:
    """Bytes that hold two codes each, low nibble first."""
    if codes.dtype != "uint8" or not codes.size or len(codes.shape) < 2:
        raise create_mismatch_error(f"Its codes are {codes.dtype} {list(codes.shape)}, expected a matrix of uint8")
    return replace(codes, dtype=FP4, shape=(*codes.shape[:-1], codes.shape[-1] * 2))


def create_grouped_record(codes: RawTensor, scale: RawTensor, group_size: int) -> TensorRecord:
    """One scale for each `group_size` elements of a row."""
    check_tensor(scale, "scale tensor", shape=(*codes.shape[:-1], -(-codes.shape[-1] // group_size)))
    scaling = LazyQParams.create_per_block(codes.dtype, scale, 0, codes.shape, -1, group_size)
    return TensorRecord.create_quantized(codes, scaling)


def create_fp8_decoder(config: Config) -> Decoder:
    """Also for a file without a config."""
    return Decoder(_has_fp8_codes, partial(_create_fp8_record, config))


def _list_scale_names(weight: StoredWeight) -> tuple[str, ...]:
    """Each of these multiplies the codes, including `_scale_inv`."""
    return f"{weight.leaf}_scale", f"{weight.leaf}_scale_inv", *(WEIGHT_SCALE_NAMES if weight.leaf == "weight" else ())


def _has_fp8_codes(weight: StoredWeight) -> bool:
    return weight.codes.dtype in FP8_DTYPES and weight.has_parameter(*_list_scale_names(weight))


def _create_fp8_record(config: Config, weight: StoredWeight) -> TensorRecord:
    codes, scale = weight.codes, weight.find_parameter(*_list_scale_names(weight))
    assert scale is not None
    if weight.has_parameter(*(f"{weight.leaf}_{suffix}" for suffix in ("global_scale", "scale_2"))):
        raise create_unsupported_error("fp8 with a second level of scales")
    if "weight_scale_semantics" in config or "weight_scale_method" in config:
        raise create_unsupported_error("GPTQModel's fp8 with scales that divide the codes")
    block = parse_block(config.get("weight_block_size"))
    if scale.dtype in ("uint8", E8M0):
        if not config:  # ComfyUI, which has no config, stores such scales in a tiled order.
            raise create_unsupported_error("fp8 with exponents for scales and no config.json")
        scale = decode_scale_bytes(scale, E8M0)
        block = block or (1, MX_GROUP_SIZE)
    candidates = (match_granularity(codes.shape, scale.shape, option) for option in (block or DEFAULT_FP8_BLOCK, None))
    granularity = Granularity((), None, None) if scale.size == 1 and not block else next(filter(None, candidates), None)
    if granularity is None:
        raise create_mismatch_error(
            f"Its scales of shape {list(scale.shape)} match neither the rows of shape {list(codes.shape)} nor "
            f"blocks of {list(block or DEFAULT_FP8_BLOCK)}"
        )
    scaling = LazyQParams(codes.dtype, scale.reshape(*granularity.grid), 0, granularity.axis, granularity.block)
    return TensorRecord.create_quantized(codes, scaling)


def create_modelopt_decoder(config: Config) -> Decoder:
    def is_packed(weight: StoredWeight) -> bool:
        return weight.codes.dtype == "uint8" and weight.has_parameter(f"{weight.leaf}_scale")

    def create_record(weight: StoredWeight) -> TensorRecord:
        if not is_packed(weight):
            return _create_fp8_record(config, weight)
        scale = weight.get_parameter(f"{weight.leaf}_scale")
        if scale.dtype != E4M3:
            raise create_unsupported_error(f"ModelOpt's {config.get('quant_algo')!r:.40} with {scale.dtype} scales")
        scale = decode_scale_bytes(scale, E4M3, weight.get_parameter(f"{weight.leaf}_scale_2"))
        group_size = parse_size(config.get("group_size")) or NVFP4_GROUP_SIZE
        return create_grouped_record(view_as_fp4(weight.codes), scale, group_size)

    return Decoder(lambda weight: is_packed(weight) or _has_fp8_codes(weight), create_record)


def create_gpt_oss_decoder(config: Config) -> Decoder:
    return Decoder(lambda weight: weight.name.endswith(("_blocks", ".blocks")), _create_gpt_oss_record)


def _create_gpt_oss_record(weight: StoredWeight) -> TensorRecord:
    """NAME_blocks [experts, N, K / 32, 16] and NAME_scales [experts, N, K / 32]. The float NAME is [experts, K, N]."""
    blocks = check_tensor(weight.codes, weight.leaf, ("uint8",), (-1, -1, -1, MX_GROUP_SIZE // 2))
    scale = decode_scale_bytes(weight.get_parameter(f"{weight.leaf.removesuffix('blocks')}scales"), E8M0)
    codes = view_as_fp4(blocks.reshape(*blocks.shape[:2], blocks.shape[2] * blocks.shape[3]))
    record = create_grouped_record(codes, scale, MX_GROUP_SIZE)
    # OpenAI's original checkpoint separates the suffix with a dot, and its float weights are not transposed.
    return replace(record, origin=weight.name[: -len("_blocks")], is_transposed=weight.leaf != "blocks")
