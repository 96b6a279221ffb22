"""Real processes, joined on 127.0.0.1."""

import json
import os
import re
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from t5x_ru.checkpoints.run_folder import RunFolder
from t5x_ru.data import sources
from t5x_ru.data.cache import Contents
from t5x_ru.data.sources import Source
from t5x_ru.errors import UserError
from t5x_ru.io.readers.rows import TableLayout

import tiny
from runs import ENDLESS_VALIDATION, QUICK, finish, logged, two_hosts, wait_for

MESH = "--gin.MESH={'fsdp': 2, 'tensor': 2}"


@pytest.fixture(scope="module")
def arguments(token_cache):
    """Dropout and packing are on."""
    return ["finetune", "--data", token_cache, *QUICK, "--gin.DECAY_STEPS=60"]


@pytest.fixture(scope="module")
def stopped(arguments, tmp_path_factory):
    """A run of two hosts, of which only the second was told to stop."""
    out = tmp_path_factory.mktemp("hosts")
    with two_hosts(*arguments, MESH, "--out", out, "--steps", 100_000) as children:
        wait_for(children[0], "Step 6 ")
        children[1].terminate()
        first, second = finish(children, 128 + signal.SIGTERM)
    assert "The same command resumes" in first[1] and "Step" not in second[1]
    (step,) = RunFolder(out).checkpoints.steps()
    return out, step


@pytest.fixture(scope="module")
def alone(arguments, stopped, process, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    process(*arguments, MESH, "--out", out, "--steps", stopped[1] + 5, JAX_NUM_CPU_DEVICES="4")
    return logged(out)


def test_two_hosts_give_the_losses_of_one_and_stop_at_the_same_step(stopped, alone):
    out, step = stopped
    assert logged(out) == pytest.approx({number: alone[number] for number in range(1, step + 1)}, abs=1e-6)
    assert len(list((out / "tensorboard").iterdir())) == 1


def test_two_hosts_keep_their_compiled_step(stopped):
    assert list(Path(os.environ["T5X_RU_CACHE"]).glob("compiled/jit__step-*"))


@pytest.mark.slow
def test_hosts_with_caches_of_their_own_share_compiled_programs_through_the_run(arguments, tmp_path_factory):
    out, printed = tmp_path_factory.mktemp("run"), []
    for steps in 1, 2:
        folders = [tmp_path_factory.mktemp("disk") for _ in range(2)]
        settings = {"folders": folders, "T5X_RU_CACHE": "cache", "JAX_DEBUG_LOG_MODULES": "jax._src.compiler"}
        with (
            two_hosts(*arguments, MESH, "--out", out, "--steps", steps, **settings) as children,
            ThreadPoolExecutor(2) as pool,
        ):
            printed = [err for ((_, err),) in pool.map(finish, [[child] for child in children])]
    assert list(out.glob(".compiled/jit__step-*"))
    assert "cache hit for 'jit__step'" in printed[0]


@pytest.mark.slow
def test_two_hosts_check_a_kernel_together_and_need_no_writable_cache(arguments, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "compiled").touch()
    settings = ["--gin.ATTENTION=pallas", "--gin.TASK_FEATURE_LENGTHS={'inputs': 32, 'targets': 16}"]
    with two_hosts(
        *arguments, *settings, MESH, "--out", tmp_path / "run", "--steps", 2, T5X_RU_CACHE=str(home)
    ) as children:
        assert "Attention is 'pallas'. Checked" in finish(children)[0][1]


@pytest.mark.slow
def test_a_signal_to_one_host_ends_the_validation_of_both(arguments, tmp_path):
    with two_hosts(*arguments, MESH, "--out", tmp_path, "--steps", 3, *ENDLESS_VALIDATION) as children:
        wait_for(children[0], "Validating step 3")
        children[1].terminate()
        finish(children, 128 + signal.SIGTERM)
    assert RunFolder(tmp_path).checkpoints.steps() == [3]


@pytest.mark.parametrize("devices", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_their_run_resumes_on_one_host_with_the_same_batches(stopped, alone, process, tmp_path, devices):
    run = shutil.copytree(stopped[0], tmp_path / "run")
    process("finetune", "--out", run, "--steps", stopped[1] + 5, JAX_NUM_CPU_DEVICES=str(devices))
    assert logged(run) == pytest.approx(alone, abs=1e-4)


@pytest.mark.slow
def test_two_hosts_pass_over_a_checkpoint_that_only_one_finds_damaged_and_validate(
    stopped, cli, briefs, tmp_path
):
    run, step = shutil.copytree(stopped[0], tmp_path / "run"), stopped[1]
    with two_hosts("finetune", "--out", run, "--steps", step + 2) as children:
        finish(children)
    max((run / f"checkpoints/{step + 2}/parameters/embedding.table").glob("c/*/*")).write_bytes(b"cut")
    with two_hosts("finetune", "--out", run, "--steps", step + 3, "--gin.EVAL_PERIOD=99999") as children:
        assert f"Resuming after step {step}." in finish(children)[0][1]
    scores = json.loads(cli("evaluate", "--model", run, "--data", briefs, "--split", "val", "--json").out)
    assert logged(run, "validation_rougeL")[step + 3] == pytest.approx(scores["rougeL"], abs=0.01)


@pytest.mark.parametrize("count", [1, 7, 101])
@pytest.mark.slow
def test_each_example_is_scored_once(cli, table, briefs, trained_run, count):
    arguments = ["evaluate", "--model", trained_run, "--json"]
    arguments += ["--data", table((tiny.read_lines(briefs / "test.jsonl") * count)[:count])]
    with two_hosts(*arguments, "--mesh", "fsdp=2,tensor=2") as children:
        (printed, _), (silence, _) = finish(children)
    assert json.loads(printed) == json.loads(cli(*arguments).out)
    assert json.loads(printed)["examples"] == count and not silence


@pytest.mark.slow
def test_an_error_that_each_host_meets_by_itself_ends_both_with_its_message(briefs, trained_run):
    with two_hosts("evaluate", "--model", trained_run, "--data", briefs / "train.jsonl") as children:
        assert all("trained on" in err for _, err in finish(children, 2))


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_host_is_killed_the_other_ends_with_an_error(arguments, tmp_path, victim):
    with two_hosts(*arguments, MESH, "--out", tmp_path, "--steps", 100_000) as children:
        wait_for(children[0], "Step 3 ")
        children[victim].kill()
        children[1 - victim].communicate(timeout=600)
        assert children[1 - victim].returncode


@pytest.mark.slow
def test_hosts_that_diverge_finish_the_save_in_flight_and_end(arguments, tmp_path):
    ruin = ["--gin.LEARNING_RATE=1e38", "--gin.WARMUP_STEPS=0", "--gin.CHECKPOINT_PERIOD=1", "--steps", 99]
    with two_hosts(*arguments, "--out", tmp_path, *ruin) as children:
        assert all("diverged at step 2" in err for _, err in finish(children, 2))
    assert RunFolder(tmp_path).checkpoints.steps() == [1]


@pytest.mark.slow
def test_a_folder_that_the_hosts_do_not_share_is_refused(arguments, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("disk") for _ in range(2)]
    with two_hosts(*arguments, "--out", "run", folders=folders) as children:
        assert all("do not share run: host 1" in err for _, err in finish(children, 2))
    assert not any(map(tiny.contents, folders))


@pytest.mark.slow
def test_hosts_with_different_data_or_one_without_any_are_refused(
    token_cache, cli, briefs, vocabulary_file, tmp_path_factory
):
    folders = [tmp_path_factory.mktemp("disk") for _ in range(2)]
    shutil.copytree(token_cache, folders[0] / "tokens")
    arguments = ["finetune", "--data", "tokens", "--out", folders[0] / "run", "--steps", 1, *QUICK]
    arguments += ["--vocab", vocabulary_file, "--gin.TASK_FEATURE_LENGTHS={'inputs': 64, 'targets': 32}"]
    with two_hosts(*arguments, folders=folders) as children:
        assert all("On host 1: tokens does not exist" in err for _, err in finish(children, 2))
    cli(
        "data",
        "cache",
        "--data",
        briefs / "test.jsonl",
        "--vocab",
        vocabulary_file,
        "--out",
        folders[1] / "tokens",
    )
    with two_hosts(*arguments, folders=folders) as children:
        assert all("Hosts 0 and 1 differ" in err for _, err in finish(children, 2))


def test_a_large_source_gets_the_command_that_caches_it(
    cli, table, vocabulary, vocabulary_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "_MOST_SHARED_BYTES", 10)
    source = Source(
        str(table([{"текст": "Мост открыт.", "summary": "Мост"}], "it's $HOME.jsonl")),
        layout=TableLayout("текст"),
    )
    with pytest.raises(UserError, match="too much to tokenize") as refusal:
        source.cache(vocabulary, Contents(prefix="кратко: "), [f"--vocab={vocabulary_file}"], shared=True)
    monkeypatch.chdir(tmp_path)
    cli(*shlex.split(re.search("`t5x-ru (.*)`", str(refusal.value))[1]))
    assert (
        len(Source("CACHE").cache(vocabulary, Contents(prefix="кратко: "), shared=True).splits["train"]) == 1
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--process-count", 2], "go together"),
        (["--coordinator-address", "127.0.0.1", "--process-count", 2, "--process-index", 0], "needs a port"),
        (
            ["--coordinator-address", "127.0.0.1:1", "--process-count", 2, "--process-index", 2],
            "out of range",
        ),
    ],
)
def test_wrong_cluster_flags_are_named(cli, flags, cause):
    assert cause in cli("finetune", *flags, status=2).err
