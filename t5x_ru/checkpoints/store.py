"""A run's Orbax checkpoints: the latest two, the best, and any milestones."""

import contextlib
import dataclasses
import itertools
import logging
import operator
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from t5x_ru.checkpoints import format_1
from t5x_ru.checkpoints.orbax_loading import load_orbax
from t5x_ru.checkpoints.saved_model import require_finite
from t5x_ru.errors import Damaged, SharedError, UserError
from t5x_ru.io.buckets import in_bucket, names_in, remove_folder, resolved
from t5x_ru.io.storage import read_json, write_json
from t5x_ru.parallel import hosts

log = logging.getLogger(__name__)

_REMOVED = ".removed"
_COMMIT_FILE = "commit_success.txt"  # in a bucket, which cannot rename a folder, Orbax writes this last
_SAVE_SECONDS = 3600
# TensorStore's names for failures that say nothing of what is stored.
_PASSING = re.compile(
    "UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE|ABORTED|RESOURCE|UNKNOWN|INTERNAL"
)


class State(NamedTuple):
    """A checkpoint holds these arrays. They may stand for only their shapes and shardings."""

    parameters: dict[str, Any]
    optimizer: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Progress:
    """This is what a checkpoint says of itself. With the run's seed, the step is the whole random state."""

    step: int
    milestone: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # of validation at this step
    score: float | None = None  # higher is better
    # Scores compare only if this is the same: metric, examples and decoding. None until it is validated.
    fingerprint: str | None = None
    reached_at: int | None = None  # the first step that scored as well, if this only equals the best
    finite: bool = True  # False if the step's gradient was not finite, so that the weights may be ruined
    skipped: list[list[int]] = dataclasses.field(default_factory=list)  # ranges of batches left out so far
    cursors: list[list[int]] = dataclasses.field(default_factory=list)  # where each part of the data stands


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """A run's checkpoints are a folder for each step. One counts only once it is whole."""

    folder: Path

    def steps(self) -> list[int]:
        named = sorted(int(name) for name in names_in(self.folder) if name.isdecimal())
        return [
            step for step in named if not in_bucket(self.folder) or (self.at(step) / _COMMIT_FILE).exists()
        ]

    def at(self, step: int) -> Path:
        return self.folder / str(step)

    def progress(self, step: int) -> Progress:
        try:
            progress = Progress(**format_1.migrate_record(read_json(self.at(step) / "progress" / "metadata")))
        except (FileNotFoundError, UserError, TypeError):
            raise self._damaged(step, "its progress/metadata is missing or cut off") from None
        if progress.step != step:
            raise self._damaged(step, f"its progress/metadata is that of step {progress.step}")
        return progress

    def replace_progress(self, progress: Progress) -> None:
        write_json(self.at(progress.step) / "progress" / "metadata", dataclasses.asdict(progress))

    def migrate_scores(self, description: dict[str, Any], options: Any, new: str) -> None:
        """Gives the fingerprint `new` to the records that an earlier format scored by the same validation."""
        old = format_1.validation_fingerprint(description, options)
        for progress in self.history():
            if progress.fingerprint == old:
                self.replace_progress(dataclasses.replace(progress, fingerprint=new))

    def history(self) -> list[Progress]:
        """Returns the records that can be read, in the order of their steps."""
        found = []
        for step in self.steps():
            with contextlib.suppress(Damaged):
                found.append(self.progress(step))
        return found

    def best(self) -> Progress | None:
        """Returns the best record by the validation last used. Of equals, the later wins."""
        return next(reversed(best_by_fingerprint(self.history()).values()), None)

    def ranked(self, by_score: bool) -> list[Progress]:
        """Lists those that could stand for the run: any that are scored like the best, then the latest."""
        best = self.best() if by_score else None

        def rank(one: Progress) -> tuple[bool, float, int]:
            competes = best is not None and one.score is not None and one.fingerprint == best.fingerprint
            return competes, (one.score or 0) if competes else 0, one.step

        return sorted(self.history(), key=rank, reverse=True)

    def read(self, step: int, item: str, shapes: Any) -> Any:
        """Reads the arrays of `shapes` from one field of `State`, into the shards that they name.

        It writes nothing, and awaits no host.
        """
        from etils import epath

        ocp = load_orbax()
        try:
            places = ocp.checkpoint_utils.construct_restore_args(shapes)
            found = ocp.PyTreeCheckpointHandler().restore(
                epath.Path(resolved(self.at(step) / item)),
                args=ocp.args.PyTreeRestore(shapes, places, partial_restore=True),
            )
        except Exception as error:  # Orbax raises plain Exceptions too
            cause = error.__cause__ or error
            text = " ".join(str(cause).split())
            if not isinstance(cause, OSError | ValueError | KeyError):
                raise cause from None
            if _PASSING.match(text) or (isinstance(cause, OSError) and type(cause) is not FileNotFoundError):
                raise UserError(
                    f"{self.at(step)} cannot be read now ({text[:200]}); check your access, and try again."
                ) from None
            mismatch = "checksum" in text.lower() or "digest" in text.lower()
            raise self._damaged(
                step, f"a checksum of its {item} does not match" if mismatch else text[:200]
            ) from None
        # For an array that is not stored, Orbax hands back what it was given.
        if any(map(operator.is_, jax.tree.leaves(found), jax.tree.leaves(shapes))):
            raise self._damaged(step, f"an array of its {item} is missing")
        return found

    def read_latest(self, shapes: State) -> tuple[State | None, Progress]:
        """Reads the latest checkpoint of which every host can read its part, if there are any."""
        problems: list[str] = []
        for step in reversed(hosts.gather(self.steps())[0]):  # a network disk may show others an old listing
            problem = None
            with hosts.together():
                try:
                    progress = self.progress(step)
                    parts = [self.read(step, item, part) for item, part in shapes._asdict().items()]
                    require_finite(State(*parts).parameters, f"The checkpoint {self.at(step)}")
                except Damaged as error:
                    problem = error.cause
            if not (problem := next(filter(None, hosts.gather(problem)), None)):
                for earlier in problems:
                    log.warning("%s. It is passed over.", earlier)
                # Validation rewrites the record, and a network disk may show others the one before.
                return State(*parts), Progress(**hosts.gather(dataclasses.asdict(progress))[0])
            problems.append(problem)
            parts = []  # frees what this host did read
        if problems:
            raise SharedError(f"{problems[0]}, and no earlier one is intact; copy it again.")
        return None, Progress(0)

    def set_aside_after(self, done: int) -> None:
        """Renames the damaged checkpoints that were passed over, as the run will write those steps anew."""
        for step in self.steps():
            if step > done:
                self._set_aside(step)

    @contextlib.contextmanager
    def writer(self) -> Iterator["Writer"]:
        """The caller holds the run's lock."""
        with hosts.together():
            if hosts.is_first():
                self._clear_leftovers()
        writer = Writer(self)
        try:
            yield writer
        except BaseException as error:
            # Otherwise a save in flight may be waiting for a host that is lost.
            if jax.process_count() == 1 or isinstance(error, SharedError):
                with contextlib.suppress(UserError):
                    writer.close()
            raise
        writer.close()

    def prune(self) -> None:
        """The one before the latest stays too, in case the latest turns out damaged."""
        history = self.history()
        latest_finite = [progress for progress in history if progress.finite][-2:]
        kept = [*history[-1:], *latest_finite, *best_by_fingerprint(history).values()]
        for progress in history:
            if progress not in kept and not progress.milestone:
                # First it stops counting, so that a half-deleted folder is never taken for a checkpoint.
                if in_bucket(folder := self.at(progress.step)):
                    (folder / _COMMIT_FILE).unlink()
                else:
                    folder = folder.rename(folder.with_suffix(_REMOVED))
                remove_folder(folder)

    def _clear_leftovers(self) -> None:
        if not in_bucket(self.folder):
            self.folder.mkdir(exist_ok=True)
        whole = self.steps()
        for name in names_in(self.folder):
            unmarked = name.isdecimal() and int(name) not in whole
            if unmarked and self._was_finished(int(name)):
                self._set_aside(int(name))
            elif unmarked or ".orbax-checkpoint-tmp" in name or name.endswith(_REMOVED):
                log.info("Removing %s, which an interruption left unfinished.", self.folder / name)
                remove_folder(self.folder / name)

    def _was_finished(self, step: int) -> bool:
        """Tells whether the save was finished, as that of a checkpoint copied into a bucket only in part
        was.
        """
        with contextlib.suppress(FileNotFoundError, UserError):
            return bool(read_json(self.at(step) / "_CHECKPOINT_METADATA").get("commit_timestamp_nsecs"))
        return False

    def _set_aside(self, step: int) -> None:
        names = (f"{step}.damaged" + f"-{n}" * (n > 1) for n in itertools.count(1))
        aside = next(self.folder / name for name in names if not (self.folder / name).exists())
        self.at(step).rename(aside)
        log.warning("The damaged %s is kept as %s.", self.at(step), aside)

    def _damaged(self, step: int, cause: str) -> UserError:
        if step not in self.steps():
            return Damaged(f"The run has just replaced {self.at(step)} with a newer one", "try again")
        return Damaged(
            f"The checkpoint {self.at(step)} is damaged ({cause})",
            "copy it again, or move it away to use an earlier one",
        )


class Writer:
    """Saves in the background. Each host writes the shards that it holds."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        ocp = load_orbax()
        from t5x_ru.checkpoints.checksummed_arrays import make_handler

        self._checkpoints, self._step = checkpoints, 0
        self._in_flight = False
        self._amended: Progress | None = None  # of the save in flight, to be written after it
        self._written, self._pruner = threading.Event(), ThreadPoolExecutor(1)
        handlers = {item: make_handler() for item in State._fields}
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(**handlers, progress=ocp.JsonCheckpointHandler()),
            async_options=ocp.options.AsyncOptions(
                timeout_secs=_SAVE_SECONDS,
                post_finalization_callback=self._written.set,  # on the first host, just before the commit
                # Made in the background, a folder that fails leaves the writers waiting for it.
                create_directories_asynchronously=False,
            ),
        )

    def save(self, state: State, progress: Progress) -> None:
        """Returns once the state may be consumed."""
        ocp = load_orbax()
        items: dict[str, Any] = {item: ocp.args.PyTreeSave(part) for item, part in state._asdict().items()}
        items["progress"] = ocp.args.JsonSave(dataclasses.asdict(progress))
        with self._explained():
            self._finish()
            self._step, self._in_flight = progress.step, True
            self._orbax.save(resolved(self._checkpoints.at(progress.step)), args=ocp.args.Composite(**items))

    def amend(self, progress: Progress) -> None:
        """Replaces the record of the latest checkpoint, now or as soon as that is written."""
        if hosts.is_first():
            self._step, self._amended = progress.step, progress
            if not self._in_flight:
                self.wait()

    def wait(self) -> None:
        """Returns once the save in flight counts as a checkpoint."""
        with self._explained():
            self._finish()

    def check(self) -> None:
        """Raises if the save in flight has failed. If it is written, older checkpoints may now go."""
        with self._explained():
            self._orbax.check_for_errors()
            if self._written.is_set():
                self._finish()

    def close(self) -> None:
        with self._pruner, self._explained():
            self._finish()
            self._orbax.close()

    def _finish(self) -> None:
        self._orbax.wait_until_finished()
        self._in_flight, amended, self._amended = False, self._amended, None
        if amended:
            self._checkpoints.replace_progress(amended)
        if amended or self._written.is_set():
            self._written.clear()
            self._pruner.submit(self._prune)

    def _prune(self) -> None:
        try:
            self._checkpoints.prune()
        except Exception as error:  # they only take room, and the next save tries again
            log.warning("Old checkpoints could not be removed (%s); the run goes on.", error)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore's messages end with the system's reason, and then details in brackets.
            cause = re.sub(r" \[[\w ]+=.*", "", " ".join(str(error.__cause__ or error).split()))[-200:]
            raise UserError(
                f"Saving step {self._step} in {self._checkpoints.folder} failed ({cause}). The earlier "
                "checkpoints are whole; check the free space and permissions, and run the same command again."
            ) from error


def best_by_fingerprint(history: list[Progress]) -> dict[str | None, Progress]:
    best: dict[str | None, Progress] = {}
    for progress in history:
        if progress.score is not None:
            rival = best.pop(progress.fingerprint, progress)
            best[progress.fingerprint] = progress if progress.score >= (rival.score or 0) else rival
    return best
