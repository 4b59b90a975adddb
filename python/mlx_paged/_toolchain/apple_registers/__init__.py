"""Counts registers and spills with Mesa's compiler for Apple GPUs: see docs/apple-registers.md.

Imports stay inside `_toolchain`, so that single kernels can be measured with nothing built.
"""
