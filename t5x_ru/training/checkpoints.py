"""A run's Orbax checkpoints: the latest, the best, and any milestones."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from absl import logging as absl_logging

from t5x_ru.errors import UserError
from t5x_ru.storage import read_json
from t5x_ru.training.step import State

_REMOVED = ".removed"

# Orbax says this at every save that does without OCDBT.
absl_logging.get_absl_logger().addFilter(lambda record: "Skipping merge of OCDBT" not in str(record.msg))


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a checkpoint says of itself."""

    step: int
    milestone: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # of validation at this step
    score: float | None = None  # higher is better
    yardstick: str | None = None  # scores compare only if this is the same: metric, examples and decoding
    sound: bool = True  # False if the step's gradient was not finite, so that the weights may be ruined


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """A folder for each step. It takes that name only once it is whole."""

    folder: Path

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def progress(self, step: int) -> Progress:
        path = self.folder / str(step) / "progress" / "metadata"
        if not path.is_file():
            raise self._damaged(step, f"it has no {path.parent.name}/{path.name}")
        return Progress(**read_json(path))

    def best(self) -> Progress | None:
        """The best by the yardstick last used. Of equals, the later."""
        return next(reversed(self.best_by_yardstick().values()), None)

    def best_by_yardstick(self) -> dict[str | None, Progress]:
        best: dict[str | None, Progress] = {}
        for progress in map(self.progress, self.steps()):
            if progress.score is not None:
                rival = best.pop(progress.yardstick, progress)
                best[progress.yardstick] = progress if progress.score >= (rival.score or 0) else rival
        return best

    def read(self, step: int, item: str, shapes: Any) -> Any:
        """One field of `State`, into the shards that `shapes` name. Nothing is written."""
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                return checkpointer.restore((self.folder / str(step) / item).absolute(), shapes)
        except Exception as error:  # Orbax raises plain Exceptions too
            cause = error.__cause__ or error
            if not isinstance(cause, OSError | ValueError | KeyError):
                raise cause from None
            raise self._damaged(step, " ".join(str(cause).split())[:200]) from None

    def read_state(self, step: int, shapes: State) -> State:
        return State(*(self.read(step, item, part) for item, part in shapes._asdict().items()))

    @contextlib.contextmanager
    def writer(self) -> Iterator[Callable[[State, Progress], None]]:
        """Yields `save`, which returns once the state may be consumed. The caller holds the run's lock."""
        self.folder.mkdir(exist_ok=True)
        for leftover in [*self.folder.glob("*.orbax-checkpoint-tmp*"), *self.folder.glob(f"*{_REMOVED}")]:
            shutil.rmtree(leftover)
        options = ocp.options.AsyncOptions(post_finalization_callback=self._prune)
        # OCDBT finds its parts by a glob, and under a path like "run [2]" saves what cannot be read back.
        # Stacked layers make few arrays, so a folder for each costs little.
        handlers = {item: ocp.StandardCheckpointHandler(use_ocdbt=False) for item in State._fields}
        handler = ocp.CompositeCheckpointHandler(**handlers, progress=ocp.JsonCheckpointHandler())
        checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)

        def save(state: State, progress: Progress) -> None:
            items: dict[str, Any] = {
                item: ocp.args.StandardSave(part) for item, part in state._asdict().items()
            }
            items["progress"] = ocp.args.JsonSave(dataclasses.asdict(progress))
            checkpointer.save((self.folder / str(progress.step)).absolute(), args=ocp.args.Composite(**items))

        with contextlib.closing(checkpointer):
            yield save
        self._prune()

    def _prune(self) -> None:
        best = {progress.step for progress in self.best_by_yardstick().values()}
        best.update([step for step in self.steps() if self.progress(step).sound][-1:])
        for step in self.steps()[:-1]:
            if step not in best and not self.progress(step).milestone:
                # Renamed first, so that a half-deleted folder is never taken for a checkpoint.
                shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}{_REMOVED}"))

    def _damaged(self, step: int, cause: str) -> UserError:
        if step not in self.steps():
            return UserError(
                f"The run has just replaced {self.folder / str(step)} with a newer one; try again."
            )
        return UserError(
            f"The checkpoint {self.folder / str(step)} is damaged ({cause}); "
            "copy it again, or move it away to use an earlier one."
        )
