"""A program that has OpenCL build a SPIR-V file's kernel, during which Mesa prints its listing.

It runs under the loader of Debian's packages, and so needs only the standard library.
"""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

_ALL_DEVICES = c_uint64(0xFFFFFFFF)
_BUILD_LOG = 0x1183


def build(spirv: bytes) -> None:
    cl = ctypes.CDLL("libOpenCL.so.1")
    for function in (cl.clCreateContext, cl.clCreateProgramWithIL, cl.clCreateKernel):
        function.restype = c_void_p

    platform, device, status = c_void_p(), c_void_p(), c_int()
    if cl.clGetPlatformIDs(1, byref(platform), None) or cl.clGetDeviceIDs(
        platform, _ALL_DEVICES, 1, byref(device), None
    ):
        sys.exit("Mesa offers no Apple GPU")
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, byref(status)))
    program = c_void_p(
        cl.clCreateProgramWithIL(context, spirv, c_size_t(len(spirv)), byref(status))
    )
    # Apple GPUs flush subnormal floats, and Mesa would otherwise add code to keep them.
    if cl.clBuildProgram(program, 1, byref(device), b"-cl-denorms-are-zero", None, None):
        log = ctypes.create_string_buffer(1 << 20)
        cl.clGetProgramBuildInfo(program, device, _BUILD_LOG, c_size_t(len(log)), log, None)
        sys.exit(f"Mesa rejected the kernel: {log.value.decode(errors='replace')}")
    if not cl.clCreateKernel(program, b"entry", byref(status)):
        sys.exit(f"Mesa made no kernel: OpenCL error {status.value}")


if __name__ == "__main__":
    build(Path(sys.argv[1]).read_bytes())
    ctypes.CDLL(None).fflush(None)
    os._exit(0)  # the driver's clean-up expects a real GPU
