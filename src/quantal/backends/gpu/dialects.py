"""The differences between CUDA C and OpenCL C. Kernels use OpenCL's built-in names, which CUDA's header defines."""

from __future__ import annotations

from typing import NamedTuple

WARP_SIZE = 32


class Dialect(NamedTuple):
    """A C dialect, and the capabilities of the device that compiles it."""

    header: str
    passes_offsets: bool  # Whether an array is passed as a buffer and a byte offset, rather than as an address.
    group_size: int = 128  # The default number of work items in a group.
    max_group_size: int = 1024
    max_parameter_bytes: int = 4096
    has_float64: bool = True
    has_ieee_floats: bool = True  # Subnormals, infinities and rounding to nearest, in float32.
    has_exact_division: bool = True  # Whether division and square root are correctly rounded.
    compute_capability: int = 0  # Of an NVIDIA GPU whose compiler accepts inline PTX, such as 90. Otherwise 0.

    @property
    def has_ptx(self) -> bool:
        return self.compute_capability > 0

    @property
    def has_float8_conversions(self) -> bool:
        return self.compute_capability >= 89


_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
#define KERNEL(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1))) void
#define FUNCTION
#define GLOBAL __global
#define LOCAL __local
#define TABLE __constant
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GROUP_ID get_group_id(0)
#define LOCAL_ID (u32)get_local_id(0)
#define make_uint2(x, y) (uint2)(x, y)
#define make_uint4(x, y, z, w) (uint4)(x, y, z, w)
"""

_CUDA = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
#define KERNEL(size) extern "C" __global__ void __launch_bounds__(size)
#define FUNCTION __device__ inline
#define GLOBAL
#define LOCAL __shared__
#define TABLE __device__ const
#define BARRIER __syncthreads()
#define GROUP_ID blockIdx.x
#define LOCAL_ID threadIdx.x
#define atomic_add atomicAdd
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double __longlong_as_double
#define as_ulong __double_as_longlong
FUNCTION u32 mul_hi(u32 a, u32 b) { return __umulhi(a, b); }
FUNCTION u64 mul_hi(u64 a, u64 b) { return __umul64hi(a, b); }
"""

# Saturating conversions from float32 to int32 and from four int32 to packed bytes, and float16 conversions.
_STANDARD_CONVERSIONS = """\
#define int_by_rint convert_int_sat_rte
#define int_by_trunc convert_int_sat_rtz
#define int_by_floor convert_int_sat_rtn
#define pack_i8(a, b, c, d) as_uint(convert_char4_sat((int4)(a, b, c, d)))
#define pack_u8(a, b, c, d) as_uint(convert_uchar4_sat((int4)(a, b, c, d)))
float from_half(u16 bits) { return vload_half(0, (half *)&bits); }
u16 to_half(float x) { u16 bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
"""

# NVIDIA has an instruction for each, which its compilers do not always select.
_PTX_CONVERSIONS = r"""#define TO_INT(name, rule) \
    FUNCTION i32 name(float x) { i32 n; asm("cvt." rule ".s32.f32 %0, %1;" : "=r"(n) : "f"(x)); return n; }
TO_INT(int_by_rint, "rni") TO_INT(int_by_trunc, "rzi") TO_INT(int_by_floor, "rmi")
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 750
#define PAIR(name, type, low, high) FUNCTION u32 name(i32 a, i32 b, u32 upper) { u32 word; \
    asm("cvt.pack.sat." type ".s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(b), "r"(a), "r"(upper)); return word; }
#else
#define PAIR(name, type, low, high) FUNCTION u32 name(i32 a, i32 b, u32 upper) { \
    return upper << 16 | (u8)min(max(b, low), high) << 8 | (u8)min(max(a, low), high); }
#endif
PAIR(pair_i8, "s8", -128, 127) PAIR(pair_u8, "u8", 0, 255)
#define pack_i8(a, b, c, d) pair_i8(a, b, pair_i8(c, d, 0))
#define pack_u8(a, b, c, d) pair_u8(a, b, pair_u8(c, d, 0))
FUNCTION float from_half(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
FUNCTION u16 to_half(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
"""

OPENCL = Dialect(_OPENCL + _STANDARD_CONVERSIONS, passes_offsets=True)
NVIDIA_OPENCL = Dialect(_OPENCL + _PTX_CONVERSIONS, passes_offsets=True, compute_capability=80)
CUDA = Dialect(_CUDA + _PTX_CONVERSIONS, passes_offsets=False, compute_capability=75)
