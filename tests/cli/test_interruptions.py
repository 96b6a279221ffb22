"""Whatever ends a run, it costs only the steps since the last checkpoint."""

import random
import resource
import shutil
import time

import pytest

from t5x_ru.checkpoints.run_folder import RunFolder
from t5x_ru.training.skipping import Skips

import tiny
from runs import QUICK, assert_same_run, finish, logged, started, wait_for


@pytest.fixture(scope="module")
def mixed(token_cache):
    """With dropout, packing and a mixture."""
    mixture = [{"objective": "denoising", "rate": 2}, {"objective": "summaries"}]
    settings = {"MIXTURE": mixture, "DROPOUT_RATE": 0.1, "CHECKPOINT_PERIOD": 4, "DECAY_STEPS": 400}
    settings |= {"TASK_FEATURE_LENGTHS": {"inputs": 96, "targets": 96}, "BATCH_SIZE": 2}
    return [
        "pretrain",
        "--data",
        token_cache,
        *QUICK,
        *(f"--gin.{key}={value}" for key, value in settings.items()),
    ]


@pytest.fixture(scope="module")
def twelve_steps(mixed, process, tmp_path_factory):
    process(*mixed, "--out", out := tmp_path_factory.mktemp("twelve"), "--steps", 12)
    assert RunFolder(out).checkpoints.steps() == [8, 12]
    return out


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_with_the_same_weights(cli, mixed, tmp_path):
    chance, run, in_a_save = random.Random(20), tmp_path / "killed", 0
    for kill in range(20):
        with started(*mixed, "--out", run, "--steps", 100_000) as child:
            wait_for(child, "Step " if kill % 5 != 4 else "Resuming")
            time.sleep(chance.uniform(0, 0.8))
            while kill % 2 and not any(run.glob("checkpoints/*-tmp*/*")) and child.poll() is None:
                time.sleep(0.001)
            assert child.poll() is None
        in_a_save += any(run.glob("checkpoints/*-tmp*"))
    assert in_a_save
    steps = max(RunFolder(run).checkpoints.steps(), default=0) + 6
    for out in run, tmp_path / "unbroken":
        cli(*mixed, "--out", out, "--steps", steps)
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_loses_nothing(twelve_steps, tmp_path):
    run = shutil.copytree(twelve_steps, tmp_path / "run")
    before = tiny.contents(run / "checkpoints")

    with started("pretrain", "--out", run, "--steps", 100_000) as child:
        resource.prlimit(
            child.pid, resource.RLIMIT_FSIZE, (40_000, 40_000)
        )  # the logs fit, the embedding not
        ((_, err),) = finish([child], 2)
    assert "Saving step 16" in err.splitlines()[-1] and "File too large" in err.splitlines()[-1]
    assert "Traceback" not in err
    assert RunFolder(run).checkpoints.steps() == [8, 12]
    assert tiny.contents(run / "checkpoints").items() >= before.items()


@pytest.mark.parametrize("file", ["optimizer/*embedding.table*/c/0/0", "progress/metadata"])
def test_a_cut_off_latest_checkpoint_is_named_passed_over_and_kept(cli, twelve_steps, tmp_path, file):
    run = shutil.copytree(twelve_steps, tmp_path / "run")
    path = next((run / "checkpoints/12").glob(file))
    path.write_bytes(path.read_bytes()[:20])
    damaged = tiny.contents(run / "checkpoints/12")
    err = cli("pretrain", "--out", run).err
    assert "checkpoints/12 is damaged" in err and "Resuming after step 8" in err
    assert tiny.contents(run / "checkpoints/12.damaged") == damaged
    assert_same_run(run, twelve_steps)


def test_with_no_sound_checkpoint_the_run_is_left_as_it_is(cli, twelve_steps, tmp_path):
    run = shutil.copytree(twelve_steps, tmp_path / "run")
    for path in run.glob("checkpoints/*/parameters/embedding.table/c/0/0"):
        path.unlink()
    before = tiny.contents(run)
    assert "checkpoints/12 is damaged" in cli("pretrain", "--out", run, "--steps", 20, status=2).err
    assert tiny.contents(run) == before


@pytest.mark.slow
def test_skipped_batches_are_left_out_and_the_past_cannot_be_changed(cli, mixed, tmp_path):
    still = [*mixed, "--gin.LEARNING_RATE=0", "--gin.DROPOUT_RATE=0"]  # so a loss tells its batch
    cli(*still, "--out", tmp_path / "all", "--steps", 14)
    cli(*still, "--out", run := tmp_path / "run", "--steps", 8)
    skipping = ["pretrain", "--out", run, "--steps", 9, "--gin.SKIP_BATCHES=[(6, 8), (11, 12)]"]
    assert "checkpoints after step 4 out of" in cli(*skipping, status=2).err
    shutil.rmtree(run / "checkpoints/8")
    cli(*skipping)
    assert list(logged(run, "batch").values()) == [1, 2, 3, 4, 5, 9, 10, 13, 14]
    assert list(logged(run).values()) == [logged(tmp_path / "all")[n] for n in logged(run, "batch").values()]


def test_any_ranges_leave_out_exactly_their_batches():
    chance = random.Random(0)
    for _ in range(200):
        ranges = [sorted(chance.choices(range(1, 30), k=2)) for _ in range(chance.randrange(4))]
        kept = [batch for batch in range(1, 80) if not any(first <= batch <= last for first, last in ranges)]
        assert [Skips(ranges).batch_of(step) for step in range(1, 40)] == kept[:39]


@pytest.mark.parametrize(
    "failure", [PermissionError(13, "Permission denied"), ValueError("UNAVAILABLE: 503")]
)
def test_a_checkpoint_that_cannot_be_reached_is_not_taken_for_damaged(
    cli, twelve_steps, monkeypatch, failure
):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", fail)
    assert "12 cannot be read now" in cli("pretrain", "--out", twelve_steps, "--steps", 20, status=2).err


def test_a_profile_is_recorded_and_the_log_has_waiting_and_memory(cli, twelve_steps, tmp_path):
    run = shutil.copytree(twelve_steps, tmp_path / "run")
    cli("pretrain", "--out", run, "--steps", 24, "--profile")
    assert len(list(run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert 1e8 < logged(run, "peak_memory_bytes")[24] <= peak and logged(run, "data_wait_seconds")[24] > 0
