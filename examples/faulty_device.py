"""Simulate a faulty device: write a dump of tiny.tflite in which one layer truncates instead of rounding.

Usage: python examples/faulty_device.py DIRECTORY. It writes DIRECTORY/image.npy and DIRECTORY/dump.npz.
"""

import sys
from pathlib import Path

import numpy as np

import quantal as qt


def write_faulty_dump(directory):
    model = qt.load(Path(__file__).with_name("tiny.tflite"))
    image = np.random.default_rng(0).integers(-128, 128, (1, 16, 16, 3), np.int8)
    conv = qt.Session(model, runtime="litert_reference", outputs=["conv"]).run(image)["conv"]

    weights = model["depthwise/weights"].transpose(3, 1, 2, 0)
    accumulators = qt.conv2d(
        conv, weights, model["depthwise/bias"], stride=2, padding="same", groups=8, to="accumulator"
    )
    depthwise = qt.rescale(
        accumulators.codes, (conv.params, weights.params), to=model.params["depthwise"], rounding="truncate"
    )

    # The last layer is correct, but its input is not.
    rows, weights = depthwise.reshape(1, -1), model["logits/weights"].T
    logits = qt.matmul(rows, weights, model["logits/bias"], to=model.params["logits"], runtime="litert_reference")

    np.save(directory / "image.npy", image)
    np.savez(directory / "dump.npz", conv=conv.codes, depthwise=depthwise.codes, logits=logits.codes)


if __name__ == "__main__":
    write_faulty_dump(Path(sys.argv[1]))
