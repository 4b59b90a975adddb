"""The structs of params.h, so that tests name their members and never count them."""

import ctypes
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@cache
def c_type(name: str) -> type:
    """The ctypes twin of a number type, or of a struct in params.h."""
    numbers = {"int": ctypes.c_int, "int64_t": ctypes.c_int64, "float": ctypes.c_float}
    if name in numbers:
        return numbers[name]
    header = re.sub(r"//.*", "", (ROOT / "metal/shared/params.h").read_text())
    body = re.search(rf"struct {name} {{(.*?)}};", header, re.DOTALL)[1]
    fields = []
    for kind, field, length in re.findall(r"(\w+) (\w+)(?:\[(\w+)\])?;", body):
        count = length and int(re.search(rf"{length} = (\d+)", header)[1])
        fields.append((field, c_type(kind) * count if count else c_type(kind)))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
