"""Quantized layers in other libraries' layouts, packed with Python integers, with their expected values."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

from model_files import write_checkpoint

LAYER = "model.layers.0.mlp.down_proj"
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NF4 = np.float32(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)
BNB_FP4 = np.float32([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / np.float32(12)
E4M3 = ml_dtypes.float8_e4m3fn


class PackedLayer(NamedTuple):
    tensors: dict  # By their names in the module. The codes come first.
    config: dict
    expected: np.ndarray

    def write(self, directory, **extra_tensors):
        tensors = {f"{LAYER}.{leaf}": array for leaf, array in self.tensors.items()} | extra_tensors
        return write_checkpoint(directory, tensors, {"model_type": "llama", "dtype": "float32"} | self.config)

    @property
    def codes_name(self):
        return f"{LAYER}.{next(iter(self.tensors))}"


def pack_rows(codes, bits, dtype):
    """Each row as a stream of fields, lowest bit first."""
    rows = (sum(int(code) << index * bits for index, code in enumerate(row)) for row in codes)
    return np.array([np.frombuffer(row.to_bytes(codes.shape[1] * bits // 8, "little"), dtype) for row in rows])


def repeat_groups(scales, group_size):
    return scales.astype(np.float32).repeat(group_size, axis=-1)


def pack_gptq(bits, version, is_reordered, group_size=32, shape=(64, 96)):
    rng = np.random.default_rng(bits)
    groups = np.arange(shape[1]) // (shape[1] if group_size == -1 else group_size)
    groups = rng.permutation(groups) if is_reordered else groups
    codes, zeros = (rng.integers(0, 2**bits, size) for size in (shape, (groups.max() + 1, shape[0])))
    scales = rng.normal(0, 0.01, zeros.shape).astype(np.float16)
    stored_zeros = pack_rows((zeros - 1) % 8 if version == "gptq" and bits == 3 else zeros, bits, np.uint32)
    if version == "gptq" and bits != 3:  # A zero of 0 borrows from the next field.
        stored_zeros -= pack_rows(np.ones_like(zeros), bits, np.uint32)
    tensors = {"qweight": pack_rows(codes, bits, np.int32).T, "qzeros": stored_zeros.view(np.int32), "scales": scales}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "checkpoint_format": version}
    return PackedLayer(
        tensors | ({"g_idx": groups.astype(np.int32)} if is_reordered else {}),
        {"quantization_config": config | {"desc_act": is_reordered}},
        np.float32(codes - zeros[groups].T) * scales[groups].T,
    )


def pack_awq(shape=(24, 160)):
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(0, 16, (count, shape[0])) for count in (shape[1], shape[1] // 32))
    scales = rng.normal(0, 0.01, zeros.shape).astype(np.float16)
    order = (np.arange(0, shape[0], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    qweight, qzeros = (pack_rows(fields[:, order], 4, np.int32) for fields in (codes, zeros))
    return PackedLayer(
        {"qweight": qweight, "qzeros": qzeros, "scales": scales},
        {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}},
        (codes.T.astype(np.float32) - repeat_groups(zeros.T, 32)) * repeat_groups(scales.T, 32),
    )


def pack_bitsandbytes_4bit(quant_type, is_nested, storage=np.uint8, shape=(24, 96)):
    rng, table = np.random.default_rng(0), {"nf4": NF4, "fp4": BNB_FP4}[quant_type]
    codes = rng.integers(0, 16, shape[0] * shape[1])
    absmax = rng.random(-(-codes.size // 64), np.float32)
    state = {"quant_type": quant_type, "blocksize": 64, "shape": shape}
    tensors = {"weight": np.uint8(codes[::2] * 16 + codes[1::2]).view(storage)[:, None], "weight.quant_map": table}
    tensors["weight.absmax"] = absmax
    if is_nested:
        state |= {"nested_blocksize": 16, "nested_offset": 0.1}
        nested_map, maxima = rng.random(256, np.float32), rng.random(-(-absmax.size // 16), np.float32)
        indices = rng.integers(0, 256, absmax.size, np.uint8)
        tensors |= {"weight.absmax": indices, "weight.nested_quant_map": nested_map, "weight.nested_absmax": maxima}
        absmax = nested_map[indices] * maxima[np.arange(absmax.size) // 16] + np.float32(0.1)
    tensors[f"weight.quant_state.bitsandbytes__{quant_type}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_storage": np.dtype(storage).name}
    expected = (table[codes] * absmax[np.arange(codes.size) // 64]).reshape(shape)
    return PackedLayer(tensors, {"quantization_config": config}, expected)


def pack_bitsandbytes_int8(shape=(24, 96)):
    rng = np.random.default_rng(0)
    codes, maxima = rng.integers(-127, 128, shape, np.int8), rng.random(shape[0], np.float32)
    return PackedLayer(
        {"weight": codes, "SCB": maxima},
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}},
        codes * maxima[:, None] * np.float32(1 / 127),
    )


def pack_mlx_affine(bits, group_size=64, shape=(24, 128)):
    rng = np.random.default_rng(bits)
    codes = rng.integers(0, 2**bits, shape)
    scales, biases = rng.normal(0, 0.01, (2, shape[0], shape[1] // group_size)).astype(ml_dtypes.bfloat16)
    settings = {"bits": 4, "group_size": 32, "mode": "mxfp4", LAYER: {"bits": bits, "group_size": group_size}}
    return PackedLayer(
        {"weight": pack_rows(codes, bits, np.uint32), "scales": scales, "biases": biases},
        {"quantization": settings, "quantization_config": settings},
        np.float32(codes) * repeat_groups(scales, group_size) + repeat_groups(biases, group_size),
    )


def pack_float_codes(library, mode, shape=(24, 64)):
    """MXFP4, MXFP8 or NVFP4, as MLX, compressed-tensors or ModelOpt stores it."""
    rng, bits, group_size = np.random.default_rng(0), int(mode[-1]), 16 if mode == "nvfp4" else 32
    codes = rng.integers(0, 16, shape) if bits == 4 else rng.integers(0, 127, shape) + 128 * (np.arange(64) % 2)
    values = E2M1[codes] if bits == 4 else np.uint8(codes).view(E4M3).astype(np.float32)
    stored = rng.integers(100, 127, (shape[0], shape[1] // group_size), np.uint8)
    scales = stored.view(E4M3).astype(np.float32) if mode == "nvfp4" else np.float32(2.0 ** (stored - 127.0))
    data, global_scale = pack_rows(codes, bits, np.uint8), np.float32([3e3])
    weights = {"num_bits": bits, "type": "float", "strategy": "group", "group_size": group_size}
    config = {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}
    if library == "mlx":
        tensors, config = {"weight": data.view(np.uint32), "scales": stored}, {"bits": bits, "group_size": group_size}
        return PackedLayer(
            tensors, {"quantization": config | {"mode": mode}}, values * repeat_groups(scales, group_size)
        )
    if library == "modelopt":
        tensors = {"weight": data, "weight_scale": stored.view(E4M3), "weight_scale_2": 1 / global_scale[0]}
        config, scales = {"quant_algo": "NVFP4"}, scales * tensors["weight_scale_2"]
    elif mode == "nvfp4":
        tensors = {"weight_packed": data, "weight_scale": stored.view(E4M3), "weight_global_scale": global_scale}
        weights["strategy"], scales = "tensor_group", scales / global_scale
    else:
        tensors = ({"weight_packed": data} if bits == 4 else {"weight": data.view(E4M3)}) | {"weight_scale": stored}
    return PackedLayer(tensors, {"quantization_config": config}, values * repeat_groups(scales, group_size))


def pack_fp8(scale_name, block=(16, 32), shape=(40, 64)):
    rng = np.random.default_rng(0)
    codes = rng.normal(0, 50, shape).astype(E4M3)
    scales = rng.random((-(-shape[0] // block[0]), shape[1] // block[1]), np.float32) / 1000
    return PackedLayer(
        {"weight": codes, scale_name: scales},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}},
        codes.astype(np.float32) * repeat_groups(scales, block[1]).repeat(block[0], axis=0)[: shape[0]],
    )


PACKERS = {
    **{
        f"{version}-{bits}{'-reordered' * is_reordered}": (pack_gptq, bits, version, is_reordered)
        for bits in (2, 3, 4, 8)
        for version, is_reordered in (("gptq", True), ("gptq_v2", False))
    },
    "gptq-one-group": (pack_gptq, 4, "gptq", False, -1),
    "gptq-partial-group": (pack_gptq, 4, "gptq", False, 64),
    "awq": (pack_awq,),
    "bnb-nf4": (pack_bitsandbytes_4bit, "nf4", False, np.uint8, (24, 128)),
    "bnb-nf4-nested-bfloat16": (pack_bitsandbytes_4bit, "nf4", True, ml_dtypes.bfloat16),
    "bnb-fp4-float32": (pack_bitsandbytes_4bit, "fp4", False, np.float32),
    "bnb-int8": (pack_bitsandbytes_int8,),
    **{f"mlx-{bits}": (pack_mlx_affine, bits, 32 << bits % 3) for bits in (2, 3, 4, 5, 6, 8)},
    **{
        f"{library}-{mode}": (pack_float_codes, library, mode)
        for library in ("mlx", "compressed-tensors")
        for mode in ("mxfp4", "mxfp8", "nvfp4")
    },
    "modelopt-nvfp4": (pack_float_codes, "modelopt", "nvfp4"),
    **{f"fp8-{name}": (pack_fp8, name) for name in ("weight_scale_inv", "scale", "qscale_weight", "scale_weight")},
}


def pack_layer(kind):
    pack, *arguments = PACKERS[kind]
    return pack(*arguments)
