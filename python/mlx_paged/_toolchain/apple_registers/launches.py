"""Asks the built library which kernels it launches on an Apple GPU, so no second list can drift."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..clang import ToolchainError
from .source import Instantiation, find_kernel

HEADING = "family: "  # precedes a family's launches in the log

_LAUNCH = re.compile(
    r"\[mlx_paged\] \w+ = (?P<template_id>\w+<.*>), grid .*?, (?P<threads>\d+) threads"
    r"(?:, constants(?P<constants>[^,]*))?"
)


def of_families(metal: Path, names: Sequence[str]) -> dict[str, list[Instantiation]]:
    """Returns each family's kernels that read the cache. The others have no key loop."""

    def reads_cache(launch: Instantiation) -> bool:
        buffers = find_kernel(metal, launch.name)[1].buffers
        return any("cache" in buffer.name and "const" in buffer.type for buffer in buffers)

    launches = parse_log(_dry_run(metal, names))
    for name in names:
        launches[name] = list(filter(reads_cache, launches[name]))
        if not launches[name]:
            raise ToolchainError(f"{name} launches no kernel that has a buffer named as a cache")
        if not all(launch.constants for launch in launches[name]):
            raise ToolchainError("The library's log names no function constants: build it again")
    return launches


def parse_log(log: str) -> dict[str, list[Instantiation]]:
    """Returns the distinct launches that MLX_PAGED_LOG shows under each heading."""
    launches = {}
    for section in log.split(HEADING)[1:]:
        name, _, lines = section.partition("\n")
        launches[name] = list(dict.fromkeys(map(_instantiation, _LAUNCH.finditer(lines))))
    return launches


def _instantiation(launch: re.Match[str]) -> Instantiation:
    settings = re.findall(r"(\d+)=(-?\d+)", launch["constants"] or "")
    constants = tuple((index, int(value)) for index, value in settings)
    return Instantiation(launch["template_id"], constants, int(launch["threads"]))


def _dry_run(metal: Path, names: Sequence[str]) -> str:
    # The user's settings and tuning would change the tiles.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MLX_PAGED_")}
    environment |= {"MLX_PAGED_SIMULATE": "1", "MLX_PAGED_LOG": "1", "MLX_PAGED_TUNING": os.devnull}
    result = subprocess.run(
        [sys.executable, "-m", "mlx_paged._toolchain.apple_registers.dry_run", metal, *names],
        env=environment,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise ToolchainError(f"The calls in the simulator failed:\n{result.stderr[-4000:]}")
    return result.stderr
