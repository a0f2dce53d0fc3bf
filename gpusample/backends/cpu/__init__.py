"""The CPU back end: programs compiled by LLVM to SIMD code, run on a pool of threads."""
