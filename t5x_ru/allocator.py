"""When memory that a CPU's programs have freed goes back to the system. Only glibc can be told."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """For the rest of the process. Each training step would otherwise wait for new, zeroed pages."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_MAX, 0)
        _GLIBC.mallopt(_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Arrays of other sizes seldom fit the gaps that earlier ones left, so without this the process grows."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
