"""The flags that make a command one process of several."""

import argparse
import contextlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator

from t5x_ru.cli.arguments import positive
from t5x_ru.errors import Interrupted, SharedError, UserError, explain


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
    from t5x_ru import hosts

    # The CPU's collectives library prints to descriptor 1, among our results.
    results = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    hosts.join(address, count, index, detect)
    if not hosts.is_first():
        logging.getLogger("t5x_ru").setLevel(logging.ERROR)
    try:
        with results, contextlib.redirect_stdout(results if hosts.is_first() else sys.stdout):
            yield
    except (SharedError, Interrupted):
        raise  # every host is on its way out
    except (Exception, KeyboardInterrupt) as error:
        _abandon(error)


def _abandon(error: BaseException) -> None:
    """Exits at once. A usual exit would wait for the other hosts, which are waiting for this one."""
    message = explain(error)
    if message is None and isinstance(error, Exception):
        traceback.print_exception(error)
    lost = "This host has stopped, or has lost another; start them all again."
    print(f"t5x-ru: error: {message or lost}", file=sys.stderr, flush=True)
    os._exit(2 if message else 1)
