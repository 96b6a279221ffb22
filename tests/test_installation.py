"""The package works outside the checkout, and the scripts do what the README says."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import tiny
from real import path_of

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **environment):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for step in ["init"], ["add", "."], ["commit", "--message", "Copy"]:
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *step, cwd=folder)
    return folder


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_package_finds_its_configs_and_tasks(
    repository, briefs, vocabulary_file, tmp_path, form
):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python, (packages,) = tmp_path / "venv/bin/python", tmp_path.glob("venv/lib/*/site-packages")
    # The dependencies are borrowed. That folder's own .pth files do not run, so the checkout is not.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, alone = [python, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    source = f"git+{repository.as_uri()}"
    if form == "wheel":
        run(*pip, "wheel", *alone, repository, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", *alone, "--ignore-installed", source, cwd=tmp_path)
    assert run(python, "-c", "import t5x_ru; print(t5x_ru.__file__)", cwd=tmp_path).startswith(str(packages))

    command = tmp_path / "venv/bin/t5x-ru"
    data = ["--data", briefs / "train.jsonl", "--vocab", vocabulary_file, "--prefix", form]
    model = ["--gin_file", "models/t5_tiny.gin", *tiny.MICRO]
    run(command, "finetune", *data, *model, "--steps", 2, "--out", "run", cwd=tmp_path)
    run(command, "export", "run", "export", cwd=tmp_path)
    assert [line["step"] for line in tiny.read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2]
    assert json.loads((tmp_path / "export/config.json").read_text())["model_type"] == "t5"


def quickstart(folder, *arguments, **environment):
    printed = run(ROOT / "scripts/quickstart.sh", *arguments, cwd=folder, **environment)
    assert printed.count("Article:") == printed.count("Model:") == 3
    assert (folder / "runs/quickstart/export/model.safetensors").is_file()
    rows = re.findall(r"^(model|lead1|lead3) +([\d. ]+)$", printed, re.MULTILINE)
    return printed, {name: [*map(float, scores.split())] for name, scores in rows}


@pytest.mark.slow
def test_the_quickstart_beats_both_baselines_on_unseen_briefs(tmp_path):
    printed, scores = quickstart(tmp_path)
    assert "synthetic" in printed
    assert all(
        ours > max(others)
        for ours, *others in zip(scores["model"], scores["lead1"], scores["lead3"], strict=True)
    )
    train, test = (
        {row["summary"] for row in tiny.read_lines(tmp_path / f"runs/quickstart/data/{split}.jsonl")}
        for split in ("train", "test")
    )
    assert not train & test


@pytest.mark.slow
def test_the_quickstart_runs_on_a_users_file(tmp_path):
    printed, scores = quickstart(
        tmp_path, path_of("news/test.jsonl.gz"), "--target-field", "title", STEPS="3"
    )
    assert "synthetic" not in printed and scores["lead1"][0] > 10
