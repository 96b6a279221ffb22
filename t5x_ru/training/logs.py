"""What a run records as it goes: metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import json
import math
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from t5x_ru import hosts
from t5x_ru.buckets import in_bucket
from t5x_ru.storage import write_file

METRICS_FILE = "metrics.jsonl"
_UPLOAD_SECONDS = 60


class Log:
    """Keeps nothing, as on every host but the first."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def store(self) -> None:
        """Makes what is written outlast the job. It comes before each checkpoint, so no step goes missing."""


class _Files(Log):
    """Appends to files in `folder`. A bucket cannot be appended to, so it gets copies of them."""

    def __init__(self, run: Path, folder: Path, done: int) -> None:
        self._run, self._folder, self._stored = run, folder, time.monotonic()
        if (run / METRICS_FILE).exists():
            lines = (run / METRICS_FILE).read_bytes().splitlines()
            write_file(
                folder / METRICS_FILE, b"".join(line + b"\n" for line in lines if _step_of(line) <= done)
            )
        (folder / "tensorboard").mkdir(exist_ok=True)
        # The library's usual writer has a thread, whose death on a full disk would block the run for good.
        self.events = EventsWriter(
            str(folder.absolute() / "tensorboard" / "events"), f".{uuid.uuid4().hex[:6]}"
        )
        self._record(done + 1, session_log=SessionLog(status=SessionLog.START))  # drops the later steps

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with (self._folder / METRICS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step} | finite), file=file)
        scalars = [
            {"tag": name, "simple_value": value} for name, value in finite.items() if value is not None
        ]
        self._record(step, summary=Summary(value=scalars))
        if time.monotonic() - self._stored > _UPLOAD_SECONDS:
            self.store()

    def store(self) -> None:
        self._stored = time.monotonic()
        for path in self._folder.rglob("*") if in_bucket(self._run) else ():
            if path.is_file():
                write_file(self._run / str(path.relative_to(self._folder)), path.read_bytes())

    def _record(self, step: int, **content: object) -> None:
        self.events.write_event(Event(step=step, wall_time=time.time(), **content))
        self.events.flush()


@contextlib.contextmanager
def open_log(run: Path, done: int) -> Iterator[Log]:
    """Lines after step `done` are dropped, as those steps run again."""
    if not hosts.is_first():
        yield Log()
        return
    with tempfile.TemporaryDirectory() if in_bucket(run) else contextlib.nullcontext(str(run)) as folder:
        files = _Files(run, Path(folder), done)
        with contextlib.closing(files.events):
            try:
                yield files
            finally:
                files.store()


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):  # cut off by a crash
        return math.inf
