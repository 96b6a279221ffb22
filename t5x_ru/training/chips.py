"""The accelerators whose speed and memory we know, from their makers' data sheets."""

import re
from typing import NamedTuple


class Chip(NamedTuple):
    teraflops: float  # dense, in bfloat16
    gigabytes: float
    kind: str  # a pattern for JAX's `device_kind`
    share: float = 1.0  # of its memory that JAX takes by default

    @property
    def limit(self) -> float:
        return self.gigabytes * self.share * 1e9


CHIPS = {
    "v4": Chip(275, 32, "TPU v4"),
    "v5e": Chip(197, 16, "TPU v5( lite|e)"),
    "v5p": Chip(459, 95, "TPU v5p?"),
    "v6e": Chip(918, 32, "TPU v6( lite|e)"),
    "a100-40": Chip(312, 40, "NVIDIA A100.*40GB", 0.75),
    "a100": Chip(312, 80, "NVIDIA A100.*80GB.*", 0.75),
    "h100": Chip(989, 80, "NVIDIA H100 80GB HBM3", 0.75),  # the SXM board; the PCIe one is slower
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.fullmatch(chip.kind, device_kind)), None)
