"""The three back ends: NumPy, the CPU through LLVM, and CUDA."""
