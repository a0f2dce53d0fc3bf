"""The CUDA back end: programs joined to the sources in kernels/, launched through CuPy."""
