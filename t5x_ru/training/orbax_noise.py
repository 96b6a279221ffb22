"""Orbax reports a failure for every array in flight, pages of it, where we report it once."""

import functools
import logging
import sys
from typing import Any

from absl import logging as absl_logging


@functools.cache
def quieten_orbax() -> None:
    for logger in absl_logging.get_absl_logger(), logging.getLogger("asyncio"):
        logger.addFilter(_is_news)
    usual_unraisable, usual_uncaught = sys.unraisablehook, sys.excepthook

    def unraisable(problem: Any) -> None:  # reads that were dropped when another failed
        if not str(problem.exc_value).startswith("Encountered error while reading array"):
            usual_unraisable(problem)

    def uncaught(kind: Any, error: BaseException, trace: Any) -> None:  # the same for writes
        from_native_code = trace is not None and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"
        if not (from_native_code and str(error) == "Event loop is closed"):
            usual_uncaught(kind, error, trace)

    sys.unraisablehook, sys.excepthook = unraisable, uncaught


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax also remarks on every save that does without OCDBT."""
    origin = record.pathname + (record.getMessage() if record.name == "asyncio" else "")
    return "Skipping merge of OCDBT" not in str(record.msg) and not (record.exc_info and "orbax" in origin)
