"""Normalize a camera frame for each channel and quantize it to a model's int8 input, in one pass over memory."""

import numpy as np

import quantal as qt

MEAN = np.float32([123.675, 116.28, 103.53])
DEVIATION = np.float32([58.395, 57.12, 57.375])
MODEL_INPUT = qt.QParams("int8", scale=0.018658448, zero_point=-14)  # Or model.params[model.inputs[0]], from qt.load.


@qt.fuse
def normalize_pixels(pixels):
    return (pixels - MEAN) / DEVIATION


def main():
    frame = np.zeros((1, 224, 224, 3), np.uint8)  # NHWC. The camera writes here.
    codes = np.empty(frame.shape, np.int8)  # The model reads from here.
    preprocess_frame = qt.plan(normalize_pixels, frame, to=MODEL_INPUT, out=codes)

    for brightness in (0, 128, 255):
        frame[...] = brightness
        preprocess_frame()
        print(f"a pixel of {brightness:3} becomes {codes[0, 0, 0].tolist()}")


if __name__ == "__main__":
    main()
