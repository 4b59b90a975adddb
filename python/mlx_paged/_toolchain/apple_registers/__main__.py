"""The command line of scripts/apple-registers."""

import argparse
import re
import sys
from pathlib import Path

from ..clang import ToolchainError
from ..translate import TranslationError
from . import compiler, debian, launches, limits, listing, report
from .families import FAMILIES
from .source import Instantiation


def main() -> None:
    options = _parse_arguments()
    try:
        violations = _show_kernels(options) if options.kernel else _show_families(options)
    except (ToolchainError, TranslationError) as error:
        sys.exit(str(error))
    if violations:
        sys.exit("\n".join(["\nFailed:", *violations]))


def _parse_arguments() -> argparse.Namespace:
    def setting(text: str) -> tuple[str, int]:
        name, _, value = text.partition("=")
        return name, int(value)

    parser = argparse.ArgumentParser(
        prog="scripts/apple-registers",
        description="Counts registers and spills with Mesa's compiler for Apple GPUs. Without "
        "--kernel, it takes what the library launches, and fails if that is over the limits.",
        allow_abbrev=False,
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only", default="", metavar="WORDS", help="families with these words, as in 'int8 128'"
    )
    choice.add_argument(
        "--kernel", action="append", metavar="'NAME<...>'", help="an instantiation; may be repeated"
    )
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="NAME=INTEGER",
        help="a function constant for each --kernel, by name or index; the others are 0",
    )
    parser.add_argument(
        "--metal", type=Path, default="metal", metavar="DIR", help="the kernels' source"
    )
    parser.add_argument("--assembly", type=Path, metavar="DIR", help="keeps the listings there")
    parser.add_argument("--loops", action="store_true", help="shows every loop of each kernel")
    options = parser.parse_args()
    if options.set and not options.kernel:
        parser.error("--set needs --kernel")
    options.metal = options.metal.resolve()
    return options


def _show_kernels(options: argparse.Namespace) -> list[str]:
    """These belong to no family, and so break no limit."""
    rows = [
        ([kernel], _measure(options, Instantiation(kernel, tuple(options.set)), kernel))
        for kernel in options.kernel
    ]
    print(report.table(["Kernel"], rows))
    return []


def _show_families(options: argparse.Namespace) -> list[str]:
    names = [name for name in FAMILIES if set(options.only.split()) <= set(name.split())]
    if not names:
        raise ToolchainError(f"No family matches. They have names like '{next(iter(FAMILIES))}'")

    debian.tools()  # a failed download is no family's fault
    measured: dict[Instantiation, report.Measurement] = {}  # families share kernels
    rows, violations = [], []
    for name, kernels in launches.of_families(options.metal, names).items():
        for kernel in kernels:
            try:
                if kernel not in measured:
                    measured[kernel] = _measure(options, kernel, f"{name}: {kernel.template_id}")
            except ToolchainError as error:  # the other families' figures are still of use
                violations.append(f"{name}, {kernel.name}: {error}")
                continue
            rows.append(([name, f"`{kernel.template_id}`"], measured[kernel]))
            found = limits.violations(measured[kernel], FAMILIES[name].most_stores)
            violations += [f"{name}, {kernel.name}: {violation}" for violation in found]
    print(report.table(["Family", "Kernel"], rows), flush=True)
    return violations


def _measure(options: argparse.Namespace, kernel: Instantiation, label: str) -> report.Measurement:
    tools = debian.tools()
    print(label, file=sys.stderr)
    compiled = compiler.compile_kernel(tools, options.metal, kernel)
    parsed = listing.parse(compiled.listing)
    if options.assembly:
        options.assembly.mkdir(parents=True, exist_ok=True)
        name = "_".join(re.findall(r"\w+", label))
        (options.assembly / f"{name}.txt").write_text(parsed.text)
    if options.loops:
        print(report.loop_tree(parsed), file=sys.stderr)
    return report.Measurement(parsed, compiled.threadgroup_bytes, compiled.keys_per_iteration)


if __name__ == "__main__":
    main()
