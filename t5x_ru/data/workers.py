"""Runs a corpus's pieces of work: in this process, or wherever an Apache Beam runner sends them."""

import contextlib
import dataclasses
import io
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from t5x_ru.errors import UserError, explain
from t5x_ru.io.buckets import in_bucket, locate, remove_folder
from t5x_ru.io.progress import progress_bar
from t5x_ru.io.storage import cache_home, scratch_folder, write_file

_ERROR = "t5x_ru refuses: "  # marks a user's error in the traceback that a runner sends back


class Workers(Protocol):
    def run(self, title: str, work: Callable[[int], object], numbers: Sequence[int]) -> None:
        """Calls `work` with each number. It must leave its result in files, and bear being called again."""

    def shared_folder(self) -> contextlib.AbstractContextManager[Path]:
        """Yields an empty folder that all the workers see, and then removes it."""


class LocalWorkers:
    def run(self, title: str, work: Callable[[int], object], numbers: Sequence[int]) -> None:
        with progress_bar(title, len(numbers)) as advance:
            for number in numbers:
                work(number)
                advance(1)

    def shared_folder(self) -> contextlib.AbstractContextManager[Path]:
        return scratch_folder(cache_home() / "scratch")


@dataclasses.dataclass(frozen=True)
class BeamWorkers:
    """Each call of `run` is one pipeline. `flags` are Beam's own options, such as `--runner=FlinkRunner`."""

    flags: Sequence[str]

    def __post_init__(self) -> None:
        self.options()

    @contextlib.contextmanager
    def shared_folder(self) -> Iterator[Path]:
        """It lies in Beam's `--temp_location`, if that is given."""
        parent = locate(self.options().get_all_options()["temp_location"] or cache_home() / "scratch")
        if not in_bucket(parent):
            with scratch_folder(parent.absolute()) as folder:
                yield folder
            return
        write_file((folder := parent / f"t5x_ru-{uuid.uuid4().hex}") / "started", "")
        try:
            yield folder
        finally:
            remove_folder(folder)

    def options(self) -> Any:
        try:
            from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
        except ImportError:
            raise UserError('--beam takes Apache Beam; run `pip install ".[beam]"` in the clone.') from None
        options = PipelineOptions(list(self.flags), pickle_library="cloudpickle")
        try:
            with contextlib.redirect_stderr(usage := io.StringIO()):
                options.get_all_options()
        except SystemExit:
            raise UserError(
                f"Beam refuses --beam: {usage.getvalue().rpartition('error: ')[2].strip()}."
            ) from None
        # Beam's own default would download and run a program.
        if (standard := options.view_as(StandardOptions)).runner in (None, "DirectRunner"):
            standard.runner = "FnApiRunner"
        return options

    def run(self, title: str, work: Callable[[int], object], numbers: Sequence[int]) -> None:
        import apache_beam as beam

        def attempt(number: int) -> None:
            try:
                try:
                    work(number)
                except OSError:  # clusters' runners would try again, but the local one does not
                    work(number)
            except Exception as error:
                if (message := explain(error)) is None:
                    raise
                raise RuntimeError(_ERROR + message) from None

        if not numbers:
            return
        try:
            with beam.Pipeline(options=self.options()) as pipeline:
                _ = pipeline | beam.Create(list(numbers)) | beam.Reshuffle() | title >> beam.Map(attempt)
        except Exception as error:  # each runner has its own
            cause = str(error).rpartition(_ERROR)[2] if _ERROR in str(error) else None
            if cause:
                raise UserError(cause.splitlines()[0].partition(" [while running")[0]) from None
            raise
