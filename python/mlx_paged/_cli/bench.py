"""Times decodes, prompts and drafts here, against mx.fast SDPA and the memory's bandwidth."""

import argparse
import json
import sys
from typing import Any

from .._base import device, tuning
from .._base.sizes import readable_size
from .._base.version import __version__
from .._build import MLX_VERSION
from .._testing.bandwidth import measure_bandwidth
from .._testing.cases import Case, measure
from .._testing.report import describe_error, duration, progress, rate, table
from .._testing.workload import BLOCK_SIZE, HEAD_DIM, HEADS, KV_HEADS, release_memory

# No cache is above 512 MiB, which with its copies suits a Mac of 8 GB. Nor are the scores, where
# SDPA builds them. No prompt takes over 70 GFLOP, so that the slowest Mac spends seconds on it.
CASES = [
    Case(1, 1024),
    Case(1, 32768),
    Case(8, 16384),
    Case(64, 2048),
    Case(8, 8192, group=1),
    Case(8, 8192, group=8, head_dim=64),
    Case(8, 8192, cache="float16"),
    Case(8, 16384, cache="int8"),
    Case(4, 8192, group=8, head_dim=256, kv_heads=2),
    Case(1, 16384, group=8, head_dim=512, kv_heads=4),
    Case(2, 8192, queries=4),
    Case(2, 8192, group=8, head_dim=256, kv_heads=2, queries=4),
    Case(1, 2048, queries=2048),
    Case(1, 2048, group=8, head_dim=256, kv_heads=2, queries=2048),
    Case(1, 4096, queries=512),
]


def add_command(parser: argparse.ArgumentParser) -> None:
    device.add_option(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        device.select(arguments)
        if device.is_simulated():
            raise ValueError("the simulator's times mean nothing. Unset MLX_PAGED_SIMULATE.")
        report = _measure_all()
    except (RuntimeError, ValueError) as error:
        print(f"mlx-paged bench: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    return int(any("error" in result for result in report["results"]))


def _measure_all() -> dict[str, Any]:
    steps = 1 + len(CASES)
    progress(1, steps, "memory bandwidth")
    rates = measure_bandwidth()
    bandwidth, results = max(rates.values()), []
    for step, case in enumerate(map(Case.for_device, CASES), start=2):
        progress(step, steps, case)
        results.append({"name": str(case), **case._asdict(), **_measure_case(case, bandwidth)})
        release_memory()
    return {
        "version": __version__,
        "mlx_version": MLX_VERSION,
        "device": device.describe(),
        "tuning": tuning.describe(),
        "bandwidth": bandwidth,
        "bandwidth_by_method": rates,
        "results": results,
    }


def _measure_case(case: Case, bandwidth: float) -> dict[str, Any]:
    try:
        found = measure(case.workload())
    except Exception as error:  # whatever it is, a bug report wants it and the other cases
        return {"error": describe_error(error)}
    return found | {
        "operations": case.operations(),
        "speed_up": found["sdpa_seconds"] / found["seconds"],
        "bandwidth_share": found["bytes"] / found["seconds"] / bandwidth,
    }


def _as_text(report: dict[str, Any]) -> str:
    header = "Cache", "Paged", "mx.fast SDPA", "Speed-up", "Of bandwidth", "TFLOP/s"
    rows = [("Sequences x tokens", *header)]
    rows += [
        (
            result["name"],
            readable_size(result["bytes"]),
            duration(result["seconds"]),
            duration(result["sdpa_seconds"]),
            f"{result['speed_up']:.2f}",
            f"{result['bandwidth_share']:.0%}",
            f"{result['operations'] / result['seconds'] / 1e12:.3g}",
        )
        for result in report["results"]
        if "error" not in result
    ]
    rates = report["bandwidth_by_method"]
    return "\n".join(
        [
            f"mlx-paged {report['version']}, MLX {report['mlx_version']}",
            f"Device: {report['device']}",
            f"Tuning: {report['tuning']}",
            f"Bandwidth: {rate(report['bandwidth'])} ({max(rates, key=rates.get)})",
            f"Unless named: one query a sequence, bfloat16, {HEADS} query and {KV_HEADS} KV heads "
            f"of {HEAD_DIM}, shuffled blocks of {BLOCK_SIZE}. SDPA has a dense float cache.\n",
            table(rows),
            *(f"FAIL {x['name']}: {x['error']}" for x in report["results"] if "error" in x),
        ]
    )
