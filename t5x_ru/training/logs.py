"""What a run records as it goes: metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import tensorboardX

from t5x_ru.storage import write_file

METRICS_FILE = "metrics.jsonl"


@contextlib.contextmanager
def metrics_writer(run: Path, done: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Yields `write(step, values)`. Lines after step `done` are dropped, as those steps run again."""
    path = run / METRICS_FILE
    if path.exists():
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
        write_file(path, "".join(line + "\n" for line in lines if _step_of(line) <= done))
    events = tensorboardX.SummaryWriter(str((run / "tensorboard").absolute()), purge_step=done + 1)

    def write(step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        print(json.dumps({"step": step} | finite), file=file, flush=True)
        for name, value in finite.items():
            if value is not None:
                events.add_scalar(name, value, step)
        events.flush()

    with path.open("a", encoding="utf-8") as file, contextlib.closing(events):
        yield write


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):  # cut off by a crash
        return math.inf
