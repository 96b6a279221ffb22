"""The training loop: steps, logs, validation and checkpoints."""

import contextlib
import dataclasses
import logging
import signal

import jax

from t5x_ru.checkpoints.run_folder import RunFolder
from t5x_ru.checkpoints.store import Progress, State
from t5x_ru.checkpoints.trained_on import write_trained_on
from t5x_ru.data.loader import batch_shapes, default_workers, prefetched_batches
from t5x_ru.errors import Interrupted, SharedError, UserError
from t5x_ru.io.buckets import locate
from t5x_ru.io.progress import bars_are_shown, progress_bar
from t5x_ru.models.parameters import count_parameters
from t5x_ru.ops.compile_cache import share_compiled_programs
from t5x_ru.parallel import hosts
from t5x_ru.training.callbacks import Callbacks
from t5x_ru.training.configuration import operative_config
from t5x_ru.training.interruption import deferred_signals
from t5x_ru.training.logs import open_log
from t5x_ru.training.meter import Meter
from t5x_ru.training.optimizers import OPTAX
from t5x_ru.training.request import Request
from t5x_ru.training.run_plan import Plan, plan_run
from t5x_ru.training.settings import Settings
from t5x_ru.training.skipping import Skips
from t5x_ru.training.trackers import Report, open_trackers
from t5x_ru.training.validator import Validator, best_so_far, describe_outcome, has_stalled

log = logging.getLogger(__name__)


_PROFILED = range(6, 11)  # steps, counted from where the run starts or resumes


def train(request: Request, profile: bool = False) -> RunFolder:
    """Starts the run that `request` describes, or resumes it if its folder has a checkpoint."""
    if request.given.model_dir is None:
        raise SharedError("Give a folder for the run with --out DIR.")
    run = RunFolder(locate(request.given.model_dir))
    with run.claim():
        share_compiled_programs(run.path)
        plan = plan_run(request)
        _require_same_plan(plan)
        trainer = plan.trainer
        state, progress = run.checkpoints.read_latest(trainer.shapes)
        if progress.step >= plan.settings.train_steps and not _awaits_validation(plan, progress):
            log.info("%s has done %d steps already; raise --steps to train on.", run.path, progress.step)
            return _finished(run)
        may_have_stalled = plan.settings.early_stopping_patience and progress.fingerprint
        if may_have_stalled and has_stalled(plan, best_so_far(plan, run), progress.step):
            log.info("%s has stopped early; raise EARLY_STOPPING_PATIENCE to train on.", run.path)
            return _finished(run)
        _describe(plan, progress.step)
        with hosts.together():
            _require_same_past(plan, run, progress)
            first = None if state else plan.first_parameters(trainer.shapes.parameters)
        state = state or trainer.start(first or {})
        with hosts.together():
            if hosts.is_first():
                run.checkpoints.set_aside_after(progress.step)
                gin_config = operative_config(plan.settings, trainer.config, plan.manifest.objectives)
                run.write(plan.manifest, plan.vocabulary, gin_config)
                write_trained_on(run, plan.trained_on)
                if validation := plan.validation:
                    run.checkpoints.migrate_scores(
                        validation.description, validation.options, validation.fingerprint
                    )
        plan.stream.seek(progress.cursors)
        with contextlib.ExitStack() as stack:
            with hosts.together():
                names = (plan.settings.report_to or []) if hosts.is_first() else []
                config = plan.manifest.settings | trainer.config.architecture
                report = stack.enter_context(open_trackers(names, run.path, config))
            _train(plan, run, state, progress, Callbacks(request.extensions.callbacks), report, profile)
    return _finished(run)


def _finished(run: RunFolder) -> RunFolder:
    if hosts.is_first() and run.checkpoints.steps():
        describe_outcome(run)
    return run


def _require_same_plan(plan: Plan) -> None:
    """Hosts that disagree would wait for each other for good, or train on a blend of their data."""
    # These may differ.
    paths = ("MODEL_DIR", "DATA", "TASK_DIR", "MIXTURE", "VOCABULARY", "INITIAL_CHECKPOINT_PATH")
    own = {name: value for name, value in plan.manifest.settings.items() if name not in paths}
    own |= {"the model": dataclasses.asdict(plan.manifest.model), "the training data": plan.manifest.data}
    own["the validation data"] = plan.validation.fingerprint if plan.validation else None
    first, *others = hosts.gather(own)
    for index, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise SharedError(
                    f"Hosts 0 and {index} differ in {name}; give all the same command and files."
                )


def _require_same_past(plan: Plan, run: RunFolder, progress: Progress) -> None:
    skips = Skips(plan.settings.skip_batches)
    if skips.passed(progress.step) != progress.skipped:
        fitting = [one.step for one in run.checkpoints.history() if skips.passed(one.step) == one.skipped]
        which = f"the checkpoints after step {max(fitting)}" if fitting else "all checkpoints, to start over,"
        raise UserError(
            f"SKIP_BATCHES changes what the run has trained on by step {progress.step}; to go back, move "
            f"{which} out of {run.checkpoints.folder}."
        )


def _train(
    plan: Plan,
    run: RunFolder,
    state: State,
    start: Progress,
    callbacks: Callbacks,
    report: Report,
    profile: bool,
) -> None:
    settings, trainer, stream, done = plan.settings, plan.trainer, plan.stream, start.step
    last, rows, skips = settings.train_steps, settings.batch_size, Skips(settings.skip_batches)
    pending, stopping, step = _awaits_validation(plan, start), False, done
    shapes = batch_shapes(rows, settings.num_microbatches, plan.features, trainer.mesh)
    workers = default_workers(stream, trainer.mesh) if settings.num_workers is None else settings.num_workers
    if done < last:
        trainer.compile(shapes)
    with (
        deferred_signals() as signals,
        run.checkpoints.writer() as writer,
        open_log(run.path, done, pending, report) as record,
        prefetched_batches(
            stream,
            range(done + 1, last + 1),
            skips.batch_of,
            shapes,
            plan.features,
            trainer.method.prepare,
            workers,
        ) as batches,
        progress_bar("Training", last, done) as advance,
        contextlib.ExitStack() as profiling,
    ):
        validate = Validator(plan, run, writer, record, signals, callbacks)
        if pending:
            stopping = not validate(state, start, last_try=0 < done < last)
        meter = Meter(done, plan.step_flops, trainer.mesh.local_devices[0], trainer.mesh.size)
        vote = hosts.Vote(trainer.mesh)
        # Step 0 has no checkpoint, so a stop that a callback requests there takes effect after step 1.
        ended = stopping or validate.stalled or (callbacks.stop and done > 0)
        for step, (batch, cursors) in enumerate(() if ended else meter.timed(batches), done + 1):
            if profile and step == min(done + _PROFILED.start, last):
                profiling.enter_context(record.profile())
            elif step == done + _PROFILED.stop:
                profiling.close()
            state, step_metrics = trainer.step(
                state, batch, step, settings.rates(step), settings.encoder_rates(step)
            )
            stopping = vote(bool(signals)) and step < last
            meter.add(step_metrics)
            writer.check()
            advance(1, status=meter.status)
            if "on_step" in callbacks.in_use:
                values = {
                    name: value.item() for name, value in jax.device_get(step_metrics)._asdict().items()
                }
                callbacks("on_step", step, values | _learning_rates(settings, step))
            milestone, ending = _due(step, settings.keep_period), step == last or callbacks.stop
            validating = _validates(plan, step) or (ending and plan.validation is not None)
            saving = stopping or milestone or validating or ending or _due(step, settings.checkpoint_period)
            # A line ends at every checkpoint, so that a resumed run logs what an unbroken one would.
            if not (saving or step == 1 or _due(step, settings.log_period)):
                continue
            number = skips.batch_of(step)
            place = {"batch": number, "epoch": number * rows / stream.rows_per_epoch}
            record.write(step, place | _learning_rates(settings, step) | meter.read())
            if not bars_are_shown():
                log.info("Step %d of %d: %s", step, last, meter.status)

            progress = Progress(
                step,
                milestone,
                finite=not meter.failing,
                skipped=skips.passed(step),
                cursors=[*map(list, cursors)],
            )
            if meter.failing and not (stopping or ending):  # wait to see whether the weights are ruined
                saving, validating = milestone, False
            if saving:
                if hosts.is_first():
                    run.lock.confirm()
                record.store()
                writer.save(state, progress)
                if "on_checkpoint" in callbacks.in_use:
                    writer.wait()
                    callbacks("on_checkpoint", step, run.checkpoints.at(step))
                    validating |= callbacks.stop and plan.validation is not None
            if validating and not stopping:
                stopping = not validate(state, progress)
            if stopping or (saving and (callbacks.stop or validate.stalled)):
                break
            meter.restart()
    if stopping:
        log.info("Stopped at step %d%s. The same command resumes.", step, ", and saved it" * (step > 0))
        raise Interrupted(signals[0] if signals else signal.SIGTERM, validate.dropped)
    if step < last:
        log.info(
            "Stopped early at step %d, as %s.",
            step,
            "a callback asked" if callbacks.stop else "validation has stopped improving",
        )


def _learning_rates(settings: Settings, step: int) -> dict[str, float]:
    """Returns the learning rates to log. That of a user's Optax optimizer is not known."""
    rates = {} if settings.optimizer == OPTAX else {"learning_rate": settings.rates(step)}
    if settings.encoder_rates != settings.rates:
        rates["encoder_learning_rate"] = settings.encoder_rates(step)
    return rates


def _validates(plan: Plan, step: int) -> bool:
    due = step == plan.settings.train_steps or _due(step, plan.settings.eval_period)
    return plan.validation is not None and 0 < step <= plan.settings.train_steps and due


def _awaits_validation(plan: Plan, progress: Progress) -> bool:
    """Tells whether this is a trained model's start, or a step that was saved and then not validated."""
    if not progress.step:
        return plan.validates_start
    return _validates(plan, progress.step) and progress.fingerprint is None


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def _describe(plan: Plan, done: int) -> None:
    settings, trainer = plan.settings, plan.trainer
    epochs = settings.train_steps * settings.batch_size / plan.stream.rows_per_epoch
    log.info(
        "%s parameters on %d x %s in %s; %d steps (%.1f epochs) of %d rows; %s.",
        *(f"{count_parameters(trainer.config):,}", trainer.mesh.size, jax.devices()[0].device_kind),
        *(trainer.compute.dtype, settings.train_steps, epochs, settings.batch_size),
        "your own optimizer"
        if settings.optimizer == OPTAX
        else f"{settings.optimizer} at a peak rate of {settings.learning_rate:g}",
    )
    if plan.validation_rows:  # as there are on an accelerator
        log.info(
            "The step has the attention %r, REMAT %r and NUM_MICROBATCHES %d, and its layers are %s.",
            *(trainer.compute.attention, settings.remat, settings.num_microbatches),
            "unrolled" if trainer.compute.unroll else "a loop",
        )
    if settings.encoder_learning_rate is not None:
        log.info("The encoder's peak rate is %g (ENCODER_LEARNING_RATE).", settings.encoder_learning_rate)
    if done:
        log.info("Resuming after step %d.", done)
