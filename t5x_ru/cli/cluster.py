"""The flags that make a command one process of several."""

import argparse
import contextlib
import ctypes
import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import TextIO

from t5x_ru.cli.arguments import positive
from t5x_ru.errors import Interrupted, SharedError, UserError, explain
from t5x_ru.io.notices import printable


def add_cluster(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each.")
    group.add_argument("--distributed", action="store_true", help="on a TPU pod or under Slurm")
    group.add_argument("--coordinator-address", metavar="HOST:PORT", help="elsewhere: that of process 0")
    group.add_argument("--process-count", type=positive, metavar="N")
    group.add_argument("--process-index", type=int, metavar="I", help="counted from 0")


@contextlib.contextmanager
def joined(options: argparse.Namespace) -> Iterator[None]:
    """Joins the other hosts, if there are any. Only the first prints notices and results."""
    places = [
        getattr(options, name, None) for name in ("coordinator_address", "process_count", "process_index")
    ]
    detect = getattr(options, "distributed", False)
    if (not detect and places == [None] * 3) or getattr(options, "alone", False):
        yield
        return
    address, count, index = places
    if None in places and not detect:
        raise UserError("--coordinator-address, --process-count and --process-index go together; give all.")
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise UserError(f"--coordinator-address needs a port, as in 10.0.0.1:1234, not {address}.")
    if index is not None and not 0 <= index < (count or index + 1):
        raise UserError(
            f"--process-index {index} is out of range; count from 0, up to below --process-count."
        )
    from t5x_ru.parallel import hosts

    os.environ.setdefault("NCCL_DEBUG", "WARN")  # without it NCCL does not say why it failed
    results = _reserve_stdout()
    hosts.join(address, count, index, detect)
    if not hosts.is_first():
        logging.getLogger("t5x_ru").setLevel(logging.ERROR)
    try:
        with results, contextlib.redirect_stdout(results if hosts.is_first() else io.StringIO()):
            yield
    except Interrupted:
        hosts.leave()
        raise
    except SharedError:
        raise  # every host is on its way out
    except (Exception, KeyboardInterrupt) as error:
        _abandon(error)


def _reserve_stdout() -> TextIO:
    """Returns standard output for our results, and sends what NCCL and Gloo print there to standard error."""
    results = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
    if sys.platform == "linux":  # a job that aborts would lose what C's buffer holds
        libc = ctypes.CDLL(None)
        libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)
    return results


def _abandon(error: BaseException) -> None:
    """Exits soon. A usual exit would wait for the other hosts, which may be waiting for this one."""
    from t5x_ru.parallel import hosts

    message = explain(error)
    if message is None and isinstance(error, Exception):
        traceback.print_exception(error)
    lost = "This host has stopped, or has lost another; start them all again."
    print(f"t5x-ru: error: {printable(message or lost)}", file=sys.stderr, flush=True)
    if message:
        hosts.leave_if_all_fail()
    os._exit(2 if message else 1)
