"""Counts the memory traffic and the collectives in the text of a program that XLA has compiled.

Each kernel is taken to read its operands and write its results once, as if there were no caches.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.\-]+) = (.*?) ([\w\-]+)\((.*?)\)(,.*)?$", re.MULTILINE)
_KERNELS = {"fusion", "custom-call", "copy", "convolution", "dot"}
_COLLECTIVES = {"all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute"}


class Instruction(NamedTuple):
    opcode: str
    result: str  # its type, such as "bf16[64,512]{1,0}" or a tuple of those
    operands: str  # their types
    attributes: str

    def callee(self, attribute: str) -> str:
        found = re.search(rf"\b{attribute}=%?([\w.\-]+)", self.attributes)
        return found[1] if found else ""


class CollectiveCount(NamedTuple):
    kind: str
    calls: int  # in a step
    operand_bytes: int  # that a device gives to them all


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            lines = _INSTRUCTION.findall(body)
            types = {line[0]: line[1] for line in lines}
            self._computations[name] = [
                Instruction(
                    opcode,
                    result,
                    " ".join(map(types.__getitem__, re.findall(r"%([\w.\-]+)", operands))),
                    rest,
                )
                for _, result, opcode, operands, rest in lines
            ]
            if is_entry:
                self._entry = name

    def bytes_moved(self, sparse_scatters: bool = False) -> int:
        """Returns the bytes that one device's kernels read and write.

        With `sparse_scatters`, a scatter touches next to nothing of the array that it writes into.
        """
        total = 0.0
        for one, runs, trips in self._executed(self._entry):
            if one.opcode not in _KERNELS:
                continue
            inner = {part.opcode: part for part in self._computations.get(one.callee("calls"), [])}
            if "custom-call" in inner:  # a library's kernel, which is handed slices of the fusion's arrays
                one, inner = inner["custom-call"], {}
            # In a loop, a kernel touches one slice of a stacked array. One that it updates is listed twice.
            listings = 2 if "dynamic-update-slice" in inner else "dynamic-slice" in inner
            arrays = list(_arrays(one.result + one.operands))
            if sparse_scatters and "scatter" in inner and arrays.count(max(arrays)) > 1:
                arrays = sorted(arrays)[:-2]
            for size, leading in arrays:
                stacked = trips and leading - trips in (0, 1)  # XLA may take one trip out of the loop
                total += runs * size / (listings * leading if listings and stacked else 1)
        return int(total)

    def collectives(self) -> list[CollectiveCount]:
        counts, sizes = collections.Counter[str](), collections.Counter[str]()
        for one, runs, _ in self._executed(self._entry):
            if (kind := one.opcode.removesuffix("-start")) in _COLLECTIVES:
                counts[kind] += runs
                sizes[kind] += runs * sum(size for size, _ in _arrays(one.operands))
        return [CollectiveCount(kind, counts[kind], sizes[kind]) for kind in sorted(counts)]

    def _executed(self, name: str, runs: int = 1, trips: int = 0) -> Iterator[tuple[Instruction, int, int]]:
        """Yields each instruction, how often it runs, and the trips of the innermost loop around it."""
        for one in self._computations[name]:
            if one.opcode == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', one.attributes)
                count = int(known[1]) if known else 1
                yield from self._executed(one.callee("body"), runs * count, count)
            elif one.opcode == "call":
                yield from self._executed(one.callee("to_apply"), runs, trips)
            else:
                yield one, runs, trips


def _arrays(types: str) -> Iterator[tuple[int, int]]:
    """Yields each array's bytes and the length of its first axis."""
    for bits, sizes in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types):
        shape = [int(size) for size in sizes.split(",") if size] or [1]
        yield math.prod(shape) * int(bits or 8) // 8, shape[0]
