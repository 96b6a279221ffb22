"""The folder of a run. It holds all that its model needs, and may be moved."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from t5x_ru.errors import UserError
from t5x_ru.models.config import ModelConfig
from t5x_ru.saved_model import SavedModel
from t5x_ru.storage import read_versioned, staged_folder, write_file, write_json
from t5x_ru.text.vocabulary import Vocabulary
from t5x_ru.training.checkpoints import Checkpoints, Progress

FORMAT_VERSION = 1
MANIFEST_FILE, GIN_FILE, _LOCK_FILE = "run.json", "operative_config.gin", ".lock"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    command: str  # "finetune" or "pretrain"
    model: ModelConfig
    settings: dict[str, Any]  # by macro
    objectives: dict[str, dict[str, Any]]  # the fields of each that is in use
    decoding: dict[str, Any]  # the model's defaults, as validation used them
    train_digest: str  # of the training tokens, with each part's objective and rate
    base_model: str | None  # the hub name that the run, or the run it came from, started with
    validated: bool  # when it last trained; if not, earlier scores no longer choose its model


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._lock = filelock.FileLock(path / _LOCK_FILE, blocking=False)

    @classmethod
    def around(cls, path: Path) -> tuple["RunFolder", int | None] | None:
        """The run that `path` is, or the run and the step if it is a checkpoint."""
        if (path / MANIFEST_FILE).is_file():
            return cls(path), None
        for place in path, path.resolve():
            run = cls(place.parent.parent)
            if place.name.isdecimal() and place.parent == run.checkpoints.folder and run.exists():
                return run, int(place.name)
        return None

    def exists(self) -> bool:
        return (self.path / MANIFEST_FILE).is_file()

    def manifest(self) -> Manifest:
        stored = read_versioned(self.path / MANIFEST_FILE, FORMAT_VERSION)
        del stored["format_version"]
        try:
            return Manifest(model=ModelConfig(**stored.pop("model")), **stored)
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{self.path / MANIFEST_FILE} is damaged ({error}); restore it from a good copy."
            ) from None

    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.path / "vocabulary")

    def chosen(self) -> Progress:
        """The checkpoint that stands for the run: the best, or without validation the latest."""
        best = self.checkpoints.best() if self.manifest().validated else None
        return best or self.checkpoints.progress(self.checkpoints.steps()[-1])

    def saved_model(self, step: int | None = None) -> SavedModel:
        manifest, steps = self.manifest(), self.checkpoints.steps()
        if not steps:
            raise UserError(f"The run {self.path} has no checkpoint yet; let it train on to one.")
        progress = self.checkpoints.progress(step) if step else self.chosen()
        settings = manifest.settings
        return SavedModel(
            name=str(self.checkpoints.folder / str(progress.step)),
            config=manifest.model,
            vocabulary=self.vocabulary(),
            read_parameters=functools.partial(self.checkpoints.read, progress.step, "parameters"),
            decoding=manifest.decoding,
            prefix=settings["PREFIX"],
            max_input_tokens=settings["TASK_FEATURE_LENGTHS"]["inputs"],
            training={"step": progress.step, "metrics": progress.metrics, "base_model": manifest.base_model}
            | {
                name.lower(): settings[name]
                for name in ("BATCH_SIZE", "OPTIMIZER", "LEARNING_RATE", "SOURCE_FIELD", "TARGET_FIELD")
            },
        )

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other trainers out of an existing run. A new one is locked by `write`, which creates it."""
        if self.exists():
            self._acquire()
        elif self.path.exists() and not (self.path.is_dir() and all(map(_is_stray, self.path.iterdir()))):
            raise UserError(
                f"{self.path} exists and is not a run folder; choose a new or empty folder for --out."
            )
        try:
            yield
        finally:
            self._lock.release(force=True)

    def write(self, manifest: Manifest, vocabulary: Vocabulary, gin_config: str) -> None:
        if not self._lock.is_locked:
            self._acquire()
            if self.exists():
                raise UserError(
                    f"Another process has just started a run in {self.path}; choose another --out."
                )
        write_json(
            self.path / MANIFEST_FILE, {"format_version": FORMAT_VERSION} | dataclasses.asdict(manifest)
        )
        write_file(self.path / GIN_FILE, gin_config)
        if not self.checkpoints.steps():
            with staged_folder(self.path / "vocabulary") as folder:
                vocabulary.save(folder)

    def _acquire(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}; stop it, or choose another --out."
            ) from None


def _is_stray(path: Path) -> bool:
    """Hidden files, and logs that the shell is writing the command's own output to."""
    return path.name.startswith(".") or path.suffix in (".log", ".out", ".err")
