// The oracles of sweep.py: the C library's functions in float64, and a true division.
#include <math.h>
#include <stdint.h>

static double compute_ulp_error(float result, double expected) {
    if (isnan(result) || isnan(expected)) return isnan(result) && isnan(expected) ? 0 : INFINITY;
    double overflow_value = 0x1p128;  // The value that infinity would have if the exponent range continued.
    double a = isinf(result) ? copysign(overflow_value, result) : result, b = fabs(expected) > overflow_value ? copysign(overflow_value, expected) : expected;
    if (a == b) return 0;
    int exponent = fabs(b) < 0x1p-126 ? -126 : fabs(b) == overflow_value ? 127 : ilogb(b);
    return ldexp(fabs(a - b), 23 - exponent);
}

// The maximum error of exp, tanh or erf (0, 1 or 2). Its input is stored in `worst_input`.
double find_max_error(int function, const float *x, const float *results, int64_t count, float *worst_input) {
    double (*expected)(double) = function == 0 ? exp : function == 1 ? tanh : erf, max_error = 0;
    for (int64_t i = 0; i < count; i++) {
        double error = compute_ulp_error(results[i], expected(x[i]));
        if (error > max_error) max_error = error, *worst_input = x[i];
    }
    return max_error;
}

int64_t count_wrong_codes(const float *x, const int8_t *codes, int64_t count, float scale, int zero_point, int ties_to_even) {
    int64_t mismatch_count = 0;
    for (int64_t i = 0; i < count; i++) {
        double steps = x[i] / scale;
        double code = (ties_to_even ? rint(steps) : trunc(steps + copysign(0.5, steps))) + zero_point;
        mismatch_count += codes[i] != (steps != steps ? zero_point : code < -128 ? -128 : code > 127 ? 127 : code);
    }
    return mismatch_count;
}
