/* The first layer of examples/tiny.tflite, computed from the header that `quantal trace --format c` writes. */
#include <stdio.h>

#include "vectors.h"

#define VECTOR(name) layer000_conv_##name

static int32_t compute_accumulator(int row, int column, int channel) {
    const int32_t *input_shape = VECTOR(input_shape), *window = VECTOR(window);
    int32_t sum = VECTOR(bias)[channel];
    for (int i = 0; i < window[0]; i++) {
        for (int j = 0; j < window[1]; j++) {
            int y = row * VECTOR(stride)[0] + i - VECTOR(pad_widths)[2];
            int x = column * VECTOR(stride)[1] + j - VECTOR(pad_widths)[4];
            if (y < 0 || y >= input_shape[1] || x < 0 || x >= input_shape[2]) continue;
            for (int k = 0; k < input_shape[3]; k++) {
                int32_t code = VECTOR(input)[(y * input_shape[2] + x) * input_shape[3] + k];
                int32_t weight = VECTOR(weights)[((channel * window[0] + i) * window[1] + j) * input_shape[3] + k];
                sum += (code - VECTOR(input_zero_point)[0]) * weight;
            }
        }
    }
    return sum;
}

/* Double rounding, for a negative shift. */
static int64_t rescale_accumulator(int32_t sum, int channel) {
    int64_t high_half = ((int64_t)sum * VECTOR(multiplier)[channel] + (1 << 30)) >> 31;
    int bits = -VECTOR(shift)[channel];
    int64_t code = ((high_half + (1 << (bits - 1)) - (high_half < 0)) >> bits) + VECTOR(output_zero_point)[0];
    const int64_t *range = VECTOR(output_range);
    return code < range[0] ? range[0] : code > range[1] ? range[1] : code;
}

int main(void) {
    const int32_t *shape = VECTOR(output_shape);
    int size = shape[1] * shape[2] * shape[3], wrong_sums = 0, wrong_codes = 0;
    for (int index = 0; index < size; index++) {
        int channel = index % shape[3], pixel = index / shape[3];
        int32_t sum = compute_accumulator(pixel / shape[2], pixel % shape[2], channel);
        wrong_sums += sum != VECTOR(accumulators)[index];
        wrong_codes += rescale_accumulator(sum, channel) != VECTOR(output)[index];
    }
    printf("%d of %d accumulators and %d outputs differ\n", wrong_sums, size, wrong_codes);
    return 0;
}
