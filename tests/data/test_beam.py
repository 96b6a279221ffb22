"""On Apache Beam's local runner, a cache and a cleaned copy are those that one process makes."""

import dataclasses
import functools
import itertools

import pytest

from t5x_ru.data.building import build
from t5x_ru.data.cache import Contents
from t5x_ru.data.sources import Source
from t5x_ru.data.synthetic import briefs
from t5x_ru.data.workers import BeamWorkers

import tiny

PROCESSES = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]


def stored(folder):
    return {name: content for name, content in tiny.contents(folder).items() if not name.startswith(".")}


@pytest.fixture
def data(table, tmp_path, monkeypatch):
    monkeypatch.setattr("t5x_ru.data.sources._GROUP_BYTES", 1)
    rows = [row | {"text": row["text"] + " </s>"} for row in briefs(90)]
    for number in range(3):
        table(rows[30 * number : 30 * number + 35], f"data/train-{number}.jsonl")
    return table(rows[:5], "data/test.jsonl").parent


def test_worker_processes_build_the_same_bytes_also_after_one_fails(data, vocabulary, tmp_path):
    recipe, marker = Source(str(data)).recipe(vocabulary, Contents(sentences=True)), tmp_path / "failed"
    build(tmp_path / "local", recipe)

    def fail_once(documents):
        yield from itertools.islice(stream := documents(), 20)
        if not marker.exists():
            marker.touch()
            raise OSError("A disk has gone.")
        yield from stream

    files = [file._replace(documents=functools.partial(fail_once, file.documents)) for file in recipe.files]
    build(tmp_path / "beam", dataclasses.replace(recipe, files=files), workers=BeamWorkers(PROCESSES))
    assert marker.exists() and stored(tmp_path / "beam") == stored(tmp_path / "local")


@pytest.mark.parametrize("flags", ["", pytest.param(" ".join(PROCESSES), marks=pytest.mark.slow)])
def test_dedup_finds_and_writes_the_same(cli, data, tmp_path, flags):
    arguments = ["data", "dedup", "--data", data, "--json", "--threshold", 0.9, "--boilerplate", 3, "--out"]
    assert (
        cli(*arguments, tmp_path / "beam", f"--beam={flags}").out == cli(*arguments, tmp_path / "local").out
    )
    assert stored(tmp_path / "beam") == stored(tmp_path / "local")
    assert len(tiny.read_lines(tmp_path / "beam/train.jsonl")) == 85


def test_a_broken_file_on_a_worker_is_named_in_one_line(cli, data, vocabulary_file, tmp_path):
    with (data / "train-2.jsonl").open("a") as file:
        file.write("{\n")
    arguments = ["--data", data, "--vocab", vocabulary_file, "--out", tmp_path / "cache", "--beam="]
    assert (
        cli("data", "cache", *arguments, status=2)
        .err.splitlines()[-1]
        .startswith(f"t5x-ru: error: {data}/train-2.jsonl, line 31")
    )


@pytest.mark.slow
def test_a_task_is_cached_on_worker_processes(cli, vocabulary_file, table, tmp_path):
    for number in range(2):
        table(briefs(20, seed=number), f"c4/c4-ru.tfrecord-0000{number}-of-04096.json")
    arguments = [
        "data",
        "cache",
        "--task",
        "mc4_ru_text",
        "--task-dir",
        tmp_path / "c4",
        "--vocab",
        vocabulary_file,
    ]
    cli(*arguments, "--out", tmp_path / "local")
    cli(*arguments, "--out", tmp_path / "beam", "--beam=" + " ".join(PROCESSES))
    assert stored(tmp_path / "beam") == stored(tmp_path / "local")
