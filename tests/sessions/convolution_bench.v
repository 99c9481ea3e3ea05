// The first layer of examples/tiny.tflite, computed from the files that `quantal trace --format hex` writes.
// It is a 3x3 convolution with stride 2 from 16x16x3 to 8x8x8, and both zero points are -128.
module convolution_bench;
  reg signed [7:0] inputs[0:767], weights[0:215], expected[0:511], outputs[0:511];
  reg signed [31:0] bias[0:7], multiplier[0:7], shift[0:7];
  reg signed [63:0] sum, code;
  integer index, tap, channel, y, x, bits, mismatch_count = 0;

  initial begin
    $readmemh("vectors/layer000_conv_input.hex", inputs);
    $readmemh("vectors/layer000_conv_weights.hex", weights);
    $readmemh("vectors/layer000_conv_bias.hex", bias);
    $readmemh("vectors/layer000_conv_multiplier.hex", multiplier);
    $readmemh("vectors/layer000_conv_shift.hex", shift);
    $readmemh("vectors/layer000_conv_output.hex", expected);
    for (index = 0; index < 512; index = index + 1) begin
      channel = index % 8;
      sum = bias[channel];
      for (tap = 0; tap < 27; tap = tap + 1) begin
        y = index / 64 * 2 + tap / 9;
        x = index / 8 % 8 * 2 + tap / 3 % 3;
        if (y < 16 && x < 16) sum = sum + (inputs[(y*16+x)*3+tap%3] + 128) * weights[channel*27+tap];
      end
      bits = -shift[channel];
      code = (sum * multiplier[channel] + 64'sd1073741824) >>> 31;
      code = ((code + (64'sd1 <<< (bits - 1)) - (code < 0 ? 64'sd1 : 64'sd0)) >>> bits) - 128;
      outputs[index] = code < -128 ? -128 : code > 127 ? 127 : code;
      if (outputs[index] !== expected[index]) mismatch_count = mismatch_count + 1;
    end
    $writememh("layer000_conv_output.hex", outputs);
    $display("%0d of 512 outputs differ", mismatch_count);
  end
endmodule
