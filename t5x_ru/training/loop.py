"""The training loop: steps, logs, validation and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from t5x_ru.data.loader import prefetched_batches
from t5x_ru.errors import UserError
from t5x_ru.inference import Runner, cache_compiled_programs
from t5x_ru.models.parameters import count_parameters
from t5x_ru.progress import bars_are_shown, progress_bar
from t5x_ru.training.checkpoints import Progress
from t5x_ru.training.configuration import Request, operative_config
from t5x_ru.training.logs import metrics_writer
from t5x_ru.training.meter import Meter
from t5x_ru.training.planning import Plan, plan_run
from t5x_ru.training.run_folder import RunFolder
from t5x_ru.training.step import State

log = logging.getLogger(__name__)


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, after it had saved a checkpoint."""

    def __init__(self, number: int) -> None:
        self.number = number


def train(request: Request) -> RunFolder:
    """Starts the run that `request` describes, or resumes it if its folder has a checkpoint."""
    if "MODEL_DIR" not in request.given:
        raise UserError("Give a folder for the run with --out DIR.")
    run = RunFolder(Path(request.given["MODEL_DIR"]).expanduser())
    with run.claim():
        plan = plan_run(request, run)
        done, steps = max(run.checkpoints.steps(), default=0), plan.settings.train_steps
        if done >= steps:
            log.info("%s has done %d steps already; raise --steps to train on.", run.path, done)
            return run
        cache_compiled_programs()
        _describe(plan, done)
        trainer = plan.trainer
        if done:
            state = run.checkpoints.read_state(done, trainer.shapes)
        else:
            state = trainer.start(plan.first_parameters(trainer.shapes.parameters))
        run.write(
            plan.manifest,
            plan.vocabulary,
            operative_config(plan.settings, trainer.config, plan.manifest.objectives),
        )
        _train(plan, run, state, done)
    return run


def _train(plan: Plan, run: RunFolder, state: State, done: int) -> None:
    settings, trainer, validation = plan.settings, plan.trainer, plan.validation
    last, rows = settings.train_steps, settings.batch_size
    rival = run.checkpoints.best_by_yardstick().get(validation.yardstick) if validation else None
    best = rival.score if rival and rival.score is not None else -math.inf
    trainer.compile(plan.stream.batch(done * rows, 1), rows, settings.num_microbatches)

    with (
        _deferred_signals() as signals,
        run.checkpoints.writer() as save,
        metrics_writer(run.path, done) as write,
        prefetched_batches(
            plan.stream, range(done, last), rows, settings.num_microbatches, trainer.mesh
        ) as batches,
        progress_bar("Training", last, done) as advance,
    ):
        meter = Meter()
        for step, batch in enumerate(batches, done + 1):
            rate = settings.rates(step)
            state, measures = trainer.step(state, batch, step, rate)
            meter.add(measures)
            advance(1, status=meter.status)

            stopping = bool(signals) and step < last
            milestone = _due(step, settings.keep_period)
            validating = validation is not None and (step == last or _due(step, settings.eval_period))
            saving = stopping or milestone or step == last or _due(step, settings.checkpoint_period)
            # A line ends at every checkpoint, so that a resumed run logs what an unbroken one would.
            if not (saving or validating or step == 1 or _due(step, settings.log_period)):
                continue
            write(
                step,
                {"epoch": step * rows / plan.stream.rows_per_epoch, "learning_rate": rate} | meter.read(),
            )
            if not bars_are_shown():
                log.info("Step %d of %d: %s", step, last, meter.status)

            progress = Progress(step, milestone, sound=not meter.failing)
            if meter.failing and not (stopping or step == last):  # wait to see whether the weights are ruined
                saving = validating = False
            if validation and validating:
                metrics = validation(Runner(trainer.config, state.parameters, trainer.mesh, trainer.compute))
                write(step, {f"validation_{name}": value for name, value in metrics.items()})
                log.info("Validation at step %d: %s", step, describe_metrics(metrics))
                if (score := validation.score(metrics)) is not None:
                    progress = dataclasses.replace(
                        progress, metrics=metrics, score=score, yardstick=validation.yardstick
                    )
                    saving, best = saving or score >= best, max(score, best)
            if saving:
                save(state, progress)
            if stopping:
                break
            meter.restart()
    if stopping:
        log.info("Stopped at step %d, and saved it. The same command resumes.", step)
        raise Interrupted(signals[0])


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.{3 if name == 'loss' else 2}f}" for name, value in metrics.items())


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM, so that the step can end and be saved. A second acts at once."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    usual = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in numbers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


def _describe(plan: Plan, done: int) -> None:
    settings, trainer = plan.settings, plan.trainer
    epochs = settings.train_steps * settings.batch_size / plan.stream.rows_per_epoch
    log.info(
        "%s parameters on %d x %s in %s; %d steps (%.1f epochs) of %d rows; %s at a peak rate of %g.",
        *(f"{count_parameters(trainer.config):,}", trainer.mesh.size, jax.devices()[0].device_kind),
        *(trainer.compute.dtype, settings.train_steps, epochs, settings.batch_size),
        *(settings.optimizer, settings.learning_rate),
    )
    if done:
        log.info("Resuming after step %d.", done)
