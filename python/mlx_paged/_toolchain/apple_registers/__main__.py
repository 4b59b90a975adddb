"""The command line of scripts/apple-registers."""

import argparse
import re
import sys
from pathlib import Path

from ..clang import ToolchainError
from ..translate import TranslationError
from . import compiler, debian, listing, report
from .source import Instantiation


def measure(options: argparse.Namespace, instantiation: Instantiation) -> report.Measurement:
    compiled = compiler.compile_kernel(debian.tools(), options.metal.resolve(), instantiation)
    parsed = listing.parse(compiled.listing)
    if options.assembly:
        options.assembly.mkdir(parents=True, exist_ok=True)
        name = "_".join(re.findall(r"\w+", instantiation.template_id))
        (options.assembly / f"{name}.txt").write_text(parsed.text)
    if options.loops:
        print(instantiation.template_id, report.loop_tree(parsed), sep="\n", flush=True)
    return report.Measurement(parsed, compiled.threadgroup_bytes, compiled.keys_per_iteration)


def setting(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    return name, int(value)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/apple-registers")
    parser.add_argument("--metal", type=Path, default=Path(__file__).parents[4] / "metal")
    parser.add_argument("--kernel", action="append", required=True)
    parser.add_argument("--set", type=setting, action="append", default=[])
    parser.add_argument("--assembly", type=Path)
    parser.add_argument("--loops", action="store_true")
    options = parser.parse_args()
    try:
        rows = [
            ([k], measure(options, Instantiation(k, tuple(options.set)))) for k in options.kernel
        ]
    except (ToolchainError, TranslationError) as error:
        sys.exit(str(error))
    print(report.table(["Kernel"], rows))


if __name__ == "__main__":
    main()
