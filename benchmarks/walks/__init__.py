"""Random walks and histograms against Numba, Dr.Jit and MCX: `python -m benchmarks.walks`."""
