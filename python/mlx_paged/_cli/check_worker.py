"""A program that runs some items of `mlx-paged check`, and prints their lines."""

import argparse

from .._base import device
from .._testing.families import FAMILIES
from .check import GENERATION, passes
from .check_generation import generate


def main() -> None:
    items = {**FAMILIES, GENERATION: generate}
    parser = argparse.ArgumentParser(description=__doc__)
    device.add_option(parser)
    parser.add_argument("names", nargs="+", choices=items)
    arguments = parser.parse_args()
    device.select(arguments)
    for name in arguments.names:
        passes(name, items[name])


if __name__ == "__main__":
    main()
