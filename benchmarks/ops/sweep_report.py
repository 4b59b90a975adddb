"""Prints the JSON that sweep.py writes as tables, and then each target with its figure."""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlx_paged._testing.cases import Case
from mlx_paged._testing.report import duration, rate, table
from mlx_paged._testing.workload import PEER_TOLERANCE

Report = dict[str, Any]
Ratios = dict[str, float]  # by case

PEERS = {
    "flash": "FA2",
    "sdpa": "mx.fast SDPA",
    "torch": "torch",
    "metal": "MLX's Metal",
    "mlx_lm": "mlx-lm 8-bit",
}
SECTIONS = ("cases", "shapes")  # of the suite "decode", and of the others


class Target(NamedTuple):
    what: str
    bound: float | None  # None for a figure that is only reported
    ratios: Ratios
    is_ceiling: bool = False

    def worst(self) -> tuple[str, float]:
        return (max if self.is_ceiling else min)(self.ratios.items(), key=lambda item: item[1])

    def misses(self) -> int:
        if self.bound is None:
            return 0
        sign = -1 if self.is_ceiling else 1
        return sum(sign * ratio < sign * self.bound for ratio in self.ratios.values())


def case_of(figures: dict[str, Any]) -> Case:
    return Case(**{key: figures[key] for key in Case._fields if key in figures})


def usual_of(case: Case) -> Case:
    """The plainer case of ours that a shape is compared with."""
    if case.selected and case.queries == 1:
        case = case._replace(tokens=case.selected)
    return case._replace(cache="bfloat16", layout="paged", selected=0, mask="")


def mean_of(ratios: Ratios) -> Ratios:
    return {f"{len(ratios)} cases": statistics.geometric_mean(ratios.values())} if ratios else {}


def bandwidth_shares(report: Report, time: str = "seconds", section: str = "cases") -> Ratios:
    best = max(report["bandwidth"].values(), default=0)
    return {
        n: x.get("share", x["bytes"] / x[time] / best)
        for n, x in report[section].items()
        if best and time in x and not x.get("selected")
    }


def speed_ups(report: Report, peer: str, time: str = "seconds", section: str = "cases") -> Ratios:
    key = f"{peer}_seconds"
    return {n: x[key] / x[time] for n, x in report[section].items() if key in x and time in x}


def targets(report: Report, time: str = "seconds") -> Iterator[Target]:
    cases = {name: case for name, case in report["cases"].items() if time in case}

    def among(ratios: Ratios, keep: Callable[[Any], bool] = bool, **fields: str) -> Ratios:
        return {
            name: ratio
            for name, ratio in ratios.items()
            if keep(cases[name]) and fields.items() <= cases[name].items()
        }

    def is_large(case: Any) -> bool:
        return bool(case["bytes"] >= report["large_bytes"] and case["layout"] == "paged")

    def time_over(name: str, baseline: str) -> float:
        return float(cases[name].get("over_baseline", cases[name][time] / cases[baseline][time]))

    def over_usual(field: str, value: str) -> Ratios:
        """The speed of each case with this value, over that of the same case without it."""
        ratios = {}
        for name, case in cases.items():
            usual = str(case_of({key: x for key, x in case.items() if key != field}))
            if case[field] == value and usual in cases:
                ratios[name] = 1 / time_over(name, usual)
        return ratios

    shares, over = bandwidth_shares(report, time), {x: speed_ups(report, x, time) for x in PEERS}
    large = f"{report['large_bytes'] >> 20} MiB or more"
    if report["on_gpu"]:
        yield Target(
            f"Share of bandwidth, {large}", 0.85, among(shares, is_large, cache="bfloat16")
        )
        ratios = among(over["torch"], is_large, cache="bfloat16")
        yield Target(f"Over dense cuDNN, {large}", 0.95, ratios)
        ratios = among(over["metal"], lambda case: is_large(case) and case["group"] >= 4)
        yield Target(f"Over MLX's Metal kernel, {large}, groups of 4 or more", 1.7, ratios)
        yield Target("fp8 over our bfloat16", 1.5, over_usual("cache", "fp8"))
        yield Target("int8 over mlx-lm's 8-bit attention", 5, over["mlx_lm"])
    else:
        ratios = among(over["torch"], lambda case: case["cache"] != "float32")
        yield Target("Over torch's best form, in 16 bits", 2, ratios)
        ratios = among(shares, lambda case: is_large(case) or case["cache"] != "bfloat16")
        yield Target(f"Share of bandwidth, every type (bfloat16 at {large})", 0.5, ratios)

    sdpa = over["sdpa"]
    yield Target("Over mx.fast SDPA, geometric mean", 1.25, mean_of(sdpa))
    yield Target("Over mx.fast SDPA, each case", 0.9, sdpa)
    yield Target("int8 over our bfloat16", 1.7, over_usual("cache", "int8"))
    ratios = {name: 1 / ratio for name, ratio in over_usual("layout", "vLLM").items()}
    yield Target("Time in vLLM's layouts over ours", 1.3, ratios, is_ceiling=True)
    ratios = {
        name: host_seconds(x) / host_seconds(x, "sdpa_") for name, x in report["host"].items()
    }
    yield Target("Host's time over mx.fast SDPA's", 2, ratios, is_ceiling=True)

    def memory_over(name: str, baseline: str) -> float:
        own, other = (cases[x]["bytes"] + cases[x]["working_bytes"] for x in (name, baseline))
        return float(own / other)

    base = report["tenfold"]["base"]
    for what, ratio_of in {"Time": time_over, "Memory": memory_over}.items():
        ratios = {
            f"the {axis}": ratio_of(name, base)
            for axis, name in report["tenfold"].items()
            if base in cases and axis != "base" and name in cases
        }
        yield Target(f"{what} for ten times the context or batch", 11, ratios, is_ceiling=True)


def times_over_usual(report: Report) -> Ratios:
    """Of each shape that has a plainer one, over that."""
    ratios = {}
    for name, figures in report["shapes"].items():
        usual = str(usual_of(case_of(figures)))
        if "over_baseline" in figures:
            ratios[name] = figures["over_baseline"]
        elif (
            usual != name and "seconds" in figures and "seconds" in report["shapes"].get(usual, {})
        ):
            ratios[name] = figures["seconds"] / report["shapes"][usual]["seconds"]
    return ratios


def times_over_apart(report: Report) -> Ratios:
    return {name: 1 / x for name, x in speed_ups(report, "apart", section="shapes").items()}


def teraflops(report: Report) -> Ratios:
    timed = {name: x for name, x in report["shapes"].items() if "seconds" in x}
    return {name: case_of(x).operations() / x["seconds"] / 1e12 for name, x in timed.items()}


def variant_targets(report: Report, core: bool) -> Iterator[Target]:
    def among(ratios: Ratios, kind: str, keep: Callable[[Case], object]) -> Ratios:
        cases = {name: case_of(report["shapes"][name]) for name in ratios}
        return {
            name: ratios[name]
            for name, case in cases.items()
            if (name in report["core_shapes"]) == core and case.kind == kind and keep(case)
        }

    def is_dense_latent(case: Case) -> bool:
        return case.latent_dims > 0 and case == usual_of(case)

    shares, over = bandwidth_shares(report, section="shapes"), times_over_usual(report)
    ratios = among(shares, "decode", lambda x: is_dense_latent(x) and x.heads <= 32)
    yield Target("Share of bandwidth, latent decode with up to 32 heads", 0.7, ratios)
    ratios = among(teraflops(report), "decode", lambda x: is_dense_latent(x) and x.heads > 32)
    yield Target("TFLOP/s, latent decode with more heads", 200, ratios)
    ratios = among(over, "decode", lambda x: x.selected)
    yield Target("A decode's time on selected keys over so long a context", 1.5, ratios, True)
    ratios = {name: 1 / x for name, x in among(over, "chunk", lambda x: x.selected).items()}
    yield Target("A chunk on selected keys over a dense one", 4, ratios)
    ratios = among(over, "prompt", lambda x: x.mask == "bool")
    yield Target("A prompt's time with a bool mask over none", 1.25, ratios, is_ceiling=True)


def shape_targets(report: Report, core: bool) -> Iterator[Target]:
    """For the core shapes, or else for the further ones."""

    def among(ratios: Ratios, *kinds: str, **fields: object) -> Ratios:
        return {
            name: ratio
            for name, ratio in ratios.items()
            if (name in report["core_shapes"]) == core
            and case_of(report["shapes"][name]).kind in kinds
            and fields.items() <= report["shapes"][name].items()
        }

    over = {peer: speed_ups(report, peer, section="shapes") for peer in PEERS}
    ratios = among(over["flash"], "prompt", "chunk")
    yield Target("Prompts and chunks over FlashAttention-2, geometric mean", 1, mean_of(ratios))
    yield Target("Prompts and chunks over FlashAttention-2, each", 0.9, ratios)
    ratios = among(over["torch"], "prompt", "chunk")
    yield Target("Prompts and chunks over cuDNN, geometric mean", None, mean_of(ratios))
    ratios = {name: 1 / ratio for name, ratio in times_over_usual(report).items()}
    yield Target("Prompts from int8 over our bfloat16", 0.8, among(ratios, "prompt", cache="int8"))
    yield Target("Drafts over FlashAttention-2", 0.85, among(over["flash"], "drafts"))
    ratios = among(bandwidth_shares(report, section="shapes"), "decode", head_dim=512)
    yield Target("Share of bandwidth, decode at head size 512", 0.85, ratios)
    ratios = among(times_over_apart(report), "mixed")
    yield Target("A mixed batch's time over its two calls apart", 1.1, ratios, is_ceiling=True)
    if not core:
        yield Target("A prompt over MLX's Metal kernel", 1, over["metal"])
    yield from variant_targets(report, core)


def host_seconds(figures: dict[str, float], prefix: str = "") -> float:
    return figures[f"{prefix}build_seconds"] + figures[f"{prefix}queue_seconds"]


def target_line(target: Target, planned: Target | None = None) -> str:
    goal = target.what
    if target.bound is not None:
        goal += f" (at {'most' if target.is_ceiling else 'least'} {target.bound:g})"
    if not target.ratios:
        return f"not measured: {goal}"
    name, worst = target.worst()
    verdict = f"MISSED in {target.misses()} of {len(target.ratios)}" if target.misses() else "met"
    line = f"{'no target' if target.bound is None else verdict}: {goal}: {worst:.2f} at {name}"
    if len(target.ratios) > 1:
        line += f"; median {statistics.median(target.ratios.values()):.2f}"
    if planned and planned.ratios and planned.ratios != target.ratios:
        line += f"; the worst with a plan {planned.worst()[1]:.2f}"
    return line


def target_lines(report: Report) -> Iterator[str]:
    """A paragraph for each suite that ran."""
    if report["cases"]:
        pairs = zip(targets(report), targets(report, "planned_seconds"), strict=True)
        yield "\n".join(target_line(*pair) for pair in pairs)
    if report["shapes"] and report["on_gpu"]:
        yield "\n".join(["Core shapes", *map(target_line, shape_targets(report, core=True))])
        if further := [x for x in shape_targets(report, core=False) if x.ratios]:
            yield "\n".join(["Further shapes, by the same bounds", *map(target_line, further)])


def cases_table(report: Report, section: str, earlier: Report | None) -> str:
    cases = report[section]
    times = {name: case["seconds"] for name, case in cases.items() if "seconds" in case}

    def column(key: str, show: Callable[[float], str]) -> dict[str, str]:
        return {name: show(case[key]) for name, case in cases.items() if key in case}

    def shown(ratios: Ratios, style: str = ".2f") -> dict[str, str]:
        return {name: format(ratio, style) for name, ratio in ratios.items()}

    columns = {
        "Cache": column("bytes", lambda size: f"{math.ceil(size / 2**20)} MiB"),
        "Paged": column("seconds", duration),
        "With a plan": column("planned_seconds", duration) if report["on_gpu"] else {},
        "Of bandwidth": shown(bandwidth_shares(report, section=section), ".0%"),
    }
    if section == "shapes":
        columns["TFLOP/s"] = shown(teraflops(report), ".3g")
        columns["Time over ours"] = shown(times_over_usual(report) | times_over_apart(report))
    for peer, title in PEERS.items():
        columns[f"Over {title}"] = shown(speed_ups(report, peer, section=section))
    if earlier:
        before = {n: x["seconds"] for n, x in earlier.get(section, {}).items() if "seconds" in x}
        columns["Earlier"] = {name: duration(time) for name, time in before.items()}
        columns["Over earlier"] = shown({n: before[n] / x for n, x in times.items() if n in before})
    filled = {title: cells for title, cells in columns.items() if cells}
    rows = [[name, *(cells.get(name, "") for cells in filled.values())] for name in cases]
    return table([["Case", *filled], *rows]) if rows else ""


def host_table(report: Report) -> str:
    keys = [f"{who}{part}_seconds" for who in ("", "sdpa_") for part in ("build", "queue")]
    rows = [[name, *(duration(x[key]) for key in keys)] for name, x in report["host"].items()]
    return table([["Host's time per call", "Build", "Queue", "SDPA's build", "Queue"], *rows])


def wrong_peers(report: Report) -> Iterator[str]:
    for name, case in (report["cases"] | report["shapes"]).items():
        for peer, title in PEERS.items():
            if not (error := case.get(f"{peer}_error", 0)) < PEER_TOLERANCE:
                yield f"WRONG {title}, {name}: its result is off by {error:.2g} of its size"


def as_text(report: Report, earlier: Report | None = None) -> str:
    report = {"shapes": {}} | report  # older files have none
    rates = ", ".join(f"{name} {rate(value)}" for name, value in report["bandwidth"].items())
    parts = [
        f"{report['device']}, MLX {report['mlx_version']}\nBandwidth: {rates}",
        *(cases_table(report, section, earlier) for section in SECTIONS),
        host_table(report) if report["host"] else "",
        "\n".join(wrong_peers(report)),
        "\n".join(f"FAIL {failure}" for failure in report["failures"]),
        *target_lines(report),
    ]
    return "\n\n".join(filter(None, parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--earlier", type=Path, help="another run's JSON, to compare times with")
    arguments = parser.parse_args()
    earlier = json.loads(arguments.earlier.read_text()) if arguments.earlier else None
    print(as_text(json.loads(arguments.json.read_text()), earlier))


if __name__ == "__main__":
    main()
