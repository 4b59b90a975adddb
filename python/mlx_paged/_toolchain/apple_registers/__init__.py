"""Counts registers and spills with Mesa's compiler for Apple GPUs: see docs/apple-registers.md.

Only dry_run.py imports more than `_toolchain`, so single kernels need nothing built.
"""
