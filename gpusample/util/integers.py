"""Integer arithmetic for the sizes of tasks and launches."""


def floor_power_of_two(value: int) -> int:
    """Return the largest power of two that is at most `value`, or 1."""
    return 1 << max(value, 1).bit_length() - 1
