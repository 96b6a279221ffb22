import functools
import json
import logging
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from t5x_ru.io.environment import prepare_environment

os.environ["NO_GCE_CHECK"] = "true"  # no test may look for Google's metadata server
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # scripts/check_gpu.py is the test of an accelerator
# No tracker may report to its makers, or to any server.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
prepare_environment()
logging.getLogger("t5x_ru").propagate = True  # to where caplog listens

_RESTRICTED = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in {without}:
        raise ModuleNotFoundError(arguments[0])
    if {offline} and event in ("socket.connect", "socket.getaddrinfo"):
        print("Went to the network:", arguments, file=sys.stderr, flush=True)
        os._exit(9)

sys.addaudithook(watch)
from t5x_ru.cli.main import main
status = main()
assert not sys.modules.keys() & {without}
sys.exit(status)
"""


def pytest_configure(config):
    """The quick tests' models are so small that optimizing their machine code costs more than it saves."""
    if config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["T5X_RU_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and expects the exit status `status`."""
    from t5x_ru.cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        result = Result(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture(scope="session")
def process():
    """Runs a command in a new process, in which the modules named in `without` cannot be imported."""

    def run(*arguments, without=(), offline=True, status=0, stdin=None, **environment):
        code = _RESTRICTED.format(without=list(without), offline=offline)
        command = [sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, input=stdin, env=os.environ | environment)
        result = Result(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def table(tmp_path):
    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture(scope="session")
def briefs(tmp_path_factory):
    from t5x_ru.data.synthetic import write_briefs

    folder = tmp_path_factory.mktemp("briefs")
    write_briefs(folder, train=400, held_out=8)
    return folder


@pytest.fixture(scope="session")
def vocabulary_file(briefs, tmp_path_factory):
    from t5x_ru.io.readers.reading import read_texts
    from t5x_ru.io.readers.rows import TableLayout
    from t5x_ru.text.tokenizers.vocabulary_training import train_vocabulary

    path = tmp_path_factory.mktemp("vocabulary") / "briefs.model"
    path.write_bytes(train_vocabulary(read_texts([briefs / "train.jsonl"], TableLayout()), 700))
    return path


@pytest.fixture(scope="session")
def vocabulary(vocabulary_file):
    from t5x_ru.text.tokenizers.vocabulary import Vocabulary

    return Vocabulary.load(vocabulary_file)


@pytest.fixture(scope="session")
def token_cache(briefs, vocabulary_file, private_cache, tmp_path_factory):
    from t5x_ru.cli.main import main

    out = tmp_path_factory.mktemp("tokens")
    assert (
        main(["data", "cache", "--data", str(briefs), "--vocab", str(vocabulary_file), "--out", str(out)])
        == 0
    )
    return out


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Gives the folder of a small random model in the shape of a published one. Do not change it."""
    import stand_ins

    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        (stand_ins.MAKERS | stand_ins.OTHER_MAKERS)[name](folder)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def trained_run(briefs, vocabulary_file, private_cache, tmp_path_factory):
    """A run whose model writes whole summaries. Copy it before changing it."""
    from t5x_ru.cli.main import main

    from tiny import MICRO

    out = tmp_path_factory.mktemp("trained") / "run"
    arguments = [
        "--data",
        briefs,
        "--vocab",
        vocabulary_file,
        "--out",
        out,
        "--steps",
        300,
        "--prefix",
        "кратко: ",
    ]
    # With dropout and the usual rate, so small a model does not always learn to read its input in time.
    settings = ["--gin.EVAL_PERIOD=150", "--gin.DROPOUT_RATE=0", "--gin.LEARNING_RATE=0.02"]
    settings += ["--gin.TASK_FEATURE_LENGTHS={'inputs': 128, 'targets': 48}"]
    assert main(["finetune", *map(str, arguments), *MICRO, *settings]) == 0
    return out
