"""Tools for users' own distributions and kernels."""
