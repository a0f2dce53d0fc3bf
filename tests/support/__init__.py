"""Code that several tests or benchmarks share, and the CUDA emulator."""
