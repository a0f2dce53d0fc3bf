"""An argument parser that raises on errors and accepts values with a leading minus."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

#: The parameters that are 3D vectors.
VECTOR_NAMES = ("axis", "tangent", "view", "a", "b", "c", "corner", "edge_x", "edge_y")


class Parser(argparse.ArgumentParser):
    """Raises ValueError instead of exiting, so that `main` reports all errors in one format."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Like `parse_args`, but also accept `--axis X Y Z` and values such as `-z**2`."""
        arguments = list(arguments)
        for index, argument in enumerate(arguments):
            following = arguments[index + 1 : index + 4]
            number_count = sum(bool(re.fullmatch(r"[-+.\deE]+", x)) for x in following)
            is_vector = argument[:2] == "--" and argument[2:].replace("-", "_") in VECTOR_NAMES
            if is_vector and number_count == 3:
                arguments[index + 1 : index + 4] = [",".join(following)]
            elif re.match(r"-[^-]", argument) and not re.fullmatch(r"-[hno]|-n[\d.e]+", argument):
                arguments[index] = f" {argument}"  # argparse then treats it as a value.
        return self.parse_args(arguments)
