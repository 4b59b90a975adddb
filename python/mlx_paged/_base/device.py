"""The device that a command runs on."""

import argparse
import os

import mlx.core as mx

from .extension import _ext


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: a GPU, if MLX has one")


def select(arguments: argparse.Namespace) -> None:
    if arguments.device:
        mx.set_default_device(getattr(mx, arguments.device))


def is_simulated() -> bool:
    return mx.default_device().type == mx.cpu and os.environ.get("MLX_PAGED_SIMULATE") == "1"


def runs_kernels() -> bool:
    return mx.default_device().type == mx.gpu or is_simulated()


def describe() -> str:
    device, cores = mx.default_device(), _ext.core_count()
    if device.type == mx.gpu:
        info = mx.device_info(device)
        return f"{info.get('device_name', 'GPU')} ({info.get('architecture')}), {cores} cores"
    if is_simulated():
        return f"Metal simulator, {cores} cores"
    return f"CPU ({_ext.instruction_set()}), {cores} cores"
