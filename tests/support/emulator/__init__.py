"""A strict emulator of CuPy that runs the real kernel sources on the CPU."""
