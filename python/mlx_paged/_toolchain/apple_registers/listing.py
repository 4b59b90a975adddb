"""Reads the machine code that Mesa prints, and finds the loop over keys in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..clang import ToolchainError

_INSTRUCTION = re.compile(
    r"^ *(?P<address>[0-9a-f]+): (?P<code>(?:[0-9a-f]{2})+) +(?P<name>\S+) *(?P<operands>.*)", re.M
)
_HALF_REGISTERS = re.compile(r"CS shader: .*?(\d+) gprs")


@dataclass(frozen=True)
class Instruction:
    address: int
    size: int
    name: str
    operands: str


@dataclass(frozen=True)
class Loop:
    instructions: tuple[Instruction, ...]
    inner: tuple["Loop", ...]

    @property
    def start(self) -> int:
        return self.instructions[0].address

    @property
    def bytes(self) -> int:
        return sum(instruction.size for instruction in self.instructions)

    @property
    def spill_stores(self) -> int:
        return self._count("stack_store")

    @property
    def spill_loads(self) -> int:
        return self._count("stack_load")

    @property
    def multiply_adds(self) -> int:
        return self._count("ffma", "hfma")

    def _count(self, *names: str) -> int:
        return sum(i.name.partition(".")[0] in names for i in self.instructions)


@dataclass(frozen=True)
class Listing:
    registers: int  # of 32 bits; a thread can have 128
    loops: tuple[Loop, ...]  # the outermost, in order
    text: str  # of the kernel's own instructions

    @property
    def key_loop(self) -> Loop | None:
        """The first outermost loop with at least half as many multiply-adds as any other. A later
        one with more is taken for a rare path, such as the same step with further checks."""
        most = max((loop.multiply_adds for loop in self.loops), default=0)
        return next((loop for loop in self.loops if 2 * loop.multiply_adds >= most > 0), None)


def parse(output: str) -> Listing:
    lines: list[re.Match[str]] = []
    for line in _INSTRUCTION.finditer(output):
        if lines and int(line["address"], 16) == 0:
            break  # the preamble, which fills the uniform registers once
        lines.append(line)
    statistics = _HALF_REGISTERS.search(output)
    if not lines or not statistics:
        raise ToolchainError(f"Mesa printed no listing:\n{output[-2000:]}")

    instructions = [
        Instruction(int(m["address"], 16), len(m["code"]) // 2, m["name"], m["operands"])
        for m in lines
    ]
    text = "".join(f"{line[0]}\n" for line in lines)
    return Listing((int(statistics[1]) + 1) // 2, _loops(instructions), text)


def _loops(instructions: Sequence[Instruction]) -> tuple[Loop, ...]:
    """A loop runs from the target of a backward jump to that jump. Mesa's loops nest properly."""
    loops: list[Loop] = []
    for jump in instructions:
        if jump.name.startswith("jmp") and jump.operands.startswith("-"):
            start = jump.address + int(jump.operands)
            body = tuple(i for i in instructions if start <= i.address <= jump.address)
            inner = tuple(loop for loop in loops if loop.start >= start)
            loops[len(loops) - len(inner) :] = [Loop(body, inner)]
    return tuple(loops)
