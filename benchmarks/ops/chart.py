"""Draws the README's chart from the JSON that sweep.py writes. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .sweep_report import Report

# Ours comes first, and alone has a strong colour.
BARS = {
    "seconds": ("mlx-paged, on shuffled blocks", "#d9480f"),
    "torch_seconds": ("torch SDPA, dense", "#364fc7"),
    "sdpa_seconds": ("mx.fast SDPA, dense", "#91a7ff"),
    "metal_seconds": ("MLX's Metal kernel on CUDA, dense", "#adb5bd"),
}


def draw(report: Report) -> Figure:
    cases = {
        name: case
        for name, case in report["cases"].items()
        if case.get("bytes", 0) >= report["large_bytes"]
        and (case["cache"], case["layout"]) == ("bfloat16", "paged")
        and name not in report["tenfold"].values()
    }
    bars = {key: bar for key, bar in BARS.items() if any(key in case for case in cases.values())}
    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(bars)
    for index, (key, (label, colour)) in enumerate(bars.items()):
        rates = {i: x["bytes"] / x[key] / 1e9 for i, x in enumerate(cases.values()) if key in x}
        places = [place + (index + 0.5) * width - 0.4 for place in rates]
        axes.bar(places, list(rates.values()), width, label=label, color=colour)
    bandwidth = max(report["bandwidth"].values()) / 1e9
    axes.axhline(bandwidth, color="black", linestyle="--", linewidth=1, label="Measured bandwidth")
    labels = [name.replace(", ", "\n").replace("head size", "D =") for name in cases]
    axes.set_xticks(range(len(cases)), labels, fontsize=9)
    axes.set_xlabel("Sequences x tokens; 32 query and 8 KV heads of D = 128 unless named")
    axes.set_ylabel("Cache read, GB/s")
    axes.set_title(f"bfloat16 decode on {report['device']}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path, help=".svg or .png")
    arguments = parser.parse_args()
    # The same figures give the same file.
    with rc_context({"svg.hashsalt": "mlx-paged", "svg.fonttype": "none"}):
        draw(json.loads(arguments.json.read_text())).savefig(
            arguments.image, metadata={"Date": None}
        )


if __name__ == "__main__":
    main()
