"""What the devices at hand can do."""

import os
from typing import TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")

_GPU_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # collectives run beside the arithmetic
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1 << 22,  # larger ones would wait for several layers
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS suits matrices this large, and needs no tuning to compile
    "xla_gpu_dot_merger_threshold_mb": 0,  # the layers fuse their projections where that pays
}


def compiler_options(device: jax.Device) -> dict[str, int]:
    """Returns XLA's options for a training step, less any that the user sets in XLA_FLAGS."""
    options = _GPU_OPTIONS if device.platform == "gpu" else {}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def has_bfloat16(device: jax.Device) -> bool:
    """Tells whether bfloat16 is the device's fast type. On a GPU before Ampere, XLA only emulates it."""
    if device.platform == "gpu":
        major, _, _ = str(device.compute_capability).partition(".")
        return not major.isdecimal() or int(major) >= 8  # AMD's have names in place of numbers
    return device.platform != "cpu"


def is_finite(array: jax.Array) -> bool:
    """Tells whether an array on one device is finite. NumPy reads a CPU's in place, and compiles nothing."""
    library = np if next(iter(array.devices())).platform == "cpu" else jax.numpy
    # A sum of squares is the fastest pass over memory. Weights that overflow it would overflow the model.
    with np.errstate(all="ignore"):
        return bool(np.isfinite(library.vdot(array, array)))


def paced(arrays: Tree) -> Tree:
    """Returns the same arrays. A CPU first waits for them, so that programs do not queue up.

    A queued program already holds its memory. And over several CPU devices, a long queue of programs with
    collectives can take all of XLA's threads, so that none ends.
    """
    return jax.block_until_ready(arrays) if jax.default_backend() == "cpu" else arrays
