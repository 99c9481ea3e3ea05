"""Calibrate and quantize a chunked array on a Dask cluster, to the same bytes as in one process.

It needs dask[array,distributed].
"""

import dask.array as da
import numpy as np
from dask.distributed import Client

import quantal as qt


def calibrate_columns(x):
    """Parameters for each column. They depend only on its minimum and maximum, so workers return only those."""
    extrema = da.stack([x.min(axis=0), x.max(axis=0)]).compute()
    return qt.calibrate(extrema, "int8", axis=1)


def quantize_array(x, params):
    """The codes. Each chunk holds whole rows, so that the columns' parameters apply to it."""
    return x.rechunk({1: -1}).map_blocks(quantize_chunk, params, meta=np.empty((0, 0), params.dtype))


def quantize_chunk(chunk, params):
    return qt.quantize(chunk, params).codes


def main():
    x = da.random.default_rng(0).standard_normal((10_000, 96), chunks=(1_500, 40)).astype(np.float32)
    with Client(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        client.run(qt.set_threads, 1)  # Dask already runs the chunks in parallel.
        params = calibrate_columns(x)
        codes, values = da.compute(quantize_array(x, params), x)

    expected = qt.quantize(values, qt.calibrate(values, "int8", axis=1))
    print(f"the same parameters as in one process: {params == expected.params}")
    print(f"the same {codes.nbytes} bytes: {codes.tobytes() == expected.codes.tobytes()}")


if __name__ == "__main__":
    main()
