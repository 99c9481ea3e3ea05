"""C functions that only some kernels need, in C that both dialects accept."""

# Each routine estimates 25 bits of the result with the device's own instruction, which may be a few ulp off. The
# estimate's residual is small, so it is exact in wrapping 32-bit arithmetic, and it determines the correction.
EXACT_DIVISION = """\
FUNCTION bool is_finite_nonzero(float x) { return (as_uint(x) & 0x7FFFFFFF) - 1 < 0x7F7FFFFF; }

// |x| = significand * 2**(exponent - 150), with the significand in [2**23, 2**24).
FUNCTION u32 get_significand(float x, i32 *exponent) {
    u32 bits = as_uint(x) & 0x7FFFFFFF;
    i32 shift = bits < 0x800000 ? (i32)clz(bits) - 8 : 0;
    *exponent = bits < 0x800000 ? 1 - shift : (i32)(bits >> 23);
    return ((bits << shift) & 0x7FFFFF) | 0x800000;
}

// The bits of the float nearest digits * 2**(exponent - 151) (slightly more if is_inexact), for digits in
// [2**24, 2**25).
FUNCTION u32 round_significand(u32 digits, bool is_inexact, i32 exponent) {
    i32 dropped_bits = clamp(2 - exponent, 1, 26);
    u32 kept = digits >> dropped_bits, residual = digits - (kept << dropped_bits);
    kept += residual + (is_inexact || (kept & 1)) > 1u << (dropped_bits - 1);
    return exponent > 254 ? 0x7F800000 : kept + ((u32)max(exponent - 1, 0) << 23);
}

FUNCTION float exact_divide(float x, float y) {
    u32 sign = (as_uint(x) ^ as_uint(y)) & 0x80000000;
    if (!is_finite_nonzero(x) || !is_finite_nonzero(y)) {
        if (!(fabs(x) < fabs(y) || fabs(x) > fabs(y))) return as_float(0x7FC00000);
        return as_float(sign | (fabs(x) > fabs(y) ? 0x7F800000 : 0));
    }
    i32 exponent, y_exponent;
    u32 a = get_significand(x, &exponent), b = get_significand(y, &y_exponent);
    if (a < b) { a *= 2; exponent -= 1; }
    u32 digits = (u32)((float)a / (float)b * 16777216.0f);
    i32 residual = (i32)((a << 24) - digits * b);
    for (; residual < 0; residual += b) digits -= 1;
    for (; residual >= (i32)b; residual -= b) digits += 1;
    return as_float(sign | round_significand(digits, residual != 0, exponent - y_exponent + 127));
}

FUNCTION float exact_sqrt(float x) {
    if (x < 0) return as_float(0x7FC00000);
    if (!is_finite_nonzero(x)) return x;
    i32 exponent;
    u32 a = get_significand(x, &exponent);
    a <<= 2 - (exponent & 1);
    u32 digits = (u32)(sqrt((float)a) * 4096.0f);
    i32 residual = (i32)((a << 24) - digits * digits);
    for (; residual < 0; digits -= 1) residual += 2 * digits - 1;
    for (; residual > (i32)(2 * digits); digits += 1) residual -= 2 * digits + 1;
    return as_float(round_significand(digits, residual != 0, (exponent + 127) / 2));
}
"""

INT128_ARITHMETIC = """\
typedef struct { u64 low, high; } i128;
FUNCTION i128 make_i128(u64 low, u64 high) { i128 x; x.low = low; x.high = high; return x; }
FUNCTION i128 i128_add(i128 a, i128 b) {
    return make_i128(a.low + b.low, a.high + b.high + (a.low + b.low < a.low));
}
FUNCTION i128 i128_sub(i128 a, i128 b) {
    return make_i128(a.low - b.low, a.high - b.high - (a.low < b.low));
}
FUNCTION i128 i128_mul(i128 a, i128 b) {
    return make_i128(a.low * b.low, mul_hi(a.low, b.low) + a.low * b.high + a.high * b.low);
}
FUNCTION i128 i128_and(i128 a, i128 b) { return make_i128(a.low & b.low, a.high & b.high); }
FUNCTION i128 i128_or(i128 a, i128 b) { return make_i128(a.low | b.low, a.high | b.high); }
FUNCTION i128 i128_xor(i128 a, i128 b) { return make_i128(a.low ^ b.low, a.high ^ b.high); }
FUNCTION i128 i128_shl(i128 a, i128 b) {
    u32 n = b.low & 63;
    return b.low & 64 ? make_i128(0, a.low << n) : make_i128(a.low << n, (a.high << n) | (a.low >> 1 >> (63 - n)));
}
FUNCTION i128 i128_shr(i128 a, i128 b) {
    u32 n = b.low & 63;
    i64 high = a.high;
    return b.low & 64 ? make_i128(high >> n, high >> 63)
        : make_i128((a.low >> n) | (a.high << 1 << (63 - n)), high >> n);
}
FUNCTION bool i128_eq(i128 a, i128 b) { return a.low == b.low && a.high == b.high; }
FUNCTION bool i128_ne(i128 a, i128 b) { return !i128_eq(a, b); }
FUNCTION bool i128_lt(i128 a, i128 b) { return a.high == b.high ? a.low < b.low : (i64)a.high < (i64)b.high; }
FUNCTION bool i128_le(i128 a, i128 b) { return !i128_lt(b, a); }
FUNCTION i128 i128_where(bool condition, i128 a, i128 b) { if (condition) return a; return b; }
"""


def _format_float8_packer(name: str) -> str:
    return f"""\
FUNCTION u32 pack_{name}(float a, float b, float c, float d) {{
    u16 low, high;
    asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    u32 word;
    asm("mov.b32 %0, {{%1, %2}};" : "=r"(word) : "h"(low), "h"(high));
    return word;
}}"""


# Each is included in the kernels that name it. Those with inline PTX are named only where the device has it.
FUNCTIONS = {
    # A 64-bit counter as two words, since 64-bit atomics are optional in OpenCL.
    "increment_counter": """\
FUNCTION void increment_counter(GLOBAL u32 *words) {
    if (atomic_add(words, 1u) == 0xFFFFFFFF) atomic_add(words + 1, 1u);
}""",
    "shuffle_xor": """\
FUNCTION u32 shuffle_xor(u32 word, u32 distance) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xFFFFFFFF;" : "+r"(word) : "r"(distance));
    return word;
}""",
    "pack_f16": """\
FUNCTION u32 pack_f16(float a, float b) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(b), "f"(a));
    return word;
}""",
    # The instruction gives 0x7FFF for NaN, where the CPU gives 0x7FC0. No other result exceeds that as an int16.
    "pack_bf16": """\
FUNCTION u32 pack_bf16(float a, float b) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(b), "f"(a));
#if __CUDA_ARCH__ >= 900
    asm("min.s16x2 %0, %0, %1;" : "+r"(word) : "r"(0x7FC07FC0));
    return word;
#else
    return (u16)min((i32)(i16)word, 0x7FC0) | (u32)min((i32)word >> 16, 0x7FC0) << 16;
#endif
}""",
    "pack_e4m3": _format_float8_packer("e4m3"),
    "pack_e5m2": _format_float8_packer("e5m2"),
    "half_from_e4m3": """\
FUNCTION u16 half_from_e4m3(u16 code) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(code));
    return halves;
}""",
}
