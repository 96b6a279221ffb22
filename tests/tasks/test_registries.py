"""Gazeta and C4, through their real download and reading code."""

import datetime
import gzip
import hashlib
import http.server
import io
import json
import threading

import numpy as np
import pyarrow.parquet
import pytest
import seqio
import tensorflow as tf
import tensorflow_datasets as tfds
from huggingface_hub import constants

from t5x_ru import tasks
from t5x_ru.data.cache import Contents, TokenCache
from t5x_ru.data.sources import Source
from t5x_ru.data.synthetic import briefs
from t5x_ru.errors import UserError

import tiny

ROWS = [
    row | {"title": f"Новость {n}", "url": "", "date": "2019-06-01 08:30:00"}
    for n, row in enumerate(briefs(60))
]
TEXT = Contents(summaries=False)
V1, V2 = "55280de535b69caa4c9dbb7f2ef843c83ec48ae1", "06792b38aac50f97d0141e636fe0cafb255c98d3"


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def gazeta_files(rows):
    return {f"gazeta_{split}.jsonl": lines(rows[n::3]) for n, split in enumerate(["train", "val", "test"])}


C4_FILES = {
    "en/c4-train.00000-of-01024.json.gz": ROWS[:10],
    "en/c4-train.00001-of-01024.json.gz": ROWS[10:20],
    "en/c4-validation.00000-of-00008.json.gz": ROWS[20:22],
    "en/c4-validation.00001-of-00008.json.gz": ROWS[22:24],
    "multilingual/c4-ru.tfrecord-00000-of-04096.json.gz": ROWS[30:50],
    "multilingual/c4-ru-validation.tfrecord-00000-of-00032.json.gz": ROWS[50:55],
    "multilingual/c4-ru-Latn.tfrecord-00000-of-00032.json.gz": ROWS[55:],
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path.removeprefix("/datasets/").partition("?")[0], b"")
        self.server.asked.append(self.path)
        self.send_response(200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        revision = (self.path.split("/resolve/") + [""])[1].split("/")[0]  # noqa: RUF005
        self.send_header("X-Repo-Commit", revision if len(revision) == 40 else "c" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[: self.server.cut])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.cut = [], None
        server.files = {
            f"allenai/c4/resolve/{tasks.c4.REVISION}/{name}": gzip.compress(lines(rows))
            for name, rows in C4_FILES.items()
        }
        for commit, rows in (V1, ROWS[:30]), (V2, ROWS):
            server.files |= {
                f"IlyaGusev/gazeta/resolve/{commit}/{name}": body for name, body in gazeta_files(rows).items()
            }
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("T5X_RU_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    tasks.configure(vocabulary=None, folder=None)


def texts_of(cache, split="train"):
    return [cache.vocabulary.decode(tokens) for tokens, _ in tiny.cached_tokens(cache.splits[split])]


def text_of(rows):
    return [row["text"] for row in rows]


def test_listing_tasks_downloads_nothing(cli, hub):
    names = cli("list").out.split()
    assert {
        "gazeta_v1",
        "gazeta_v2_headlines",
        "gazeta_v2_text",
        "c4_en_denoising",
        "mc4_ru_gap_sentences",
    } <= set(names)
    assert not hub.asked


def test_gazeta_comes_from_its_pinned_commits_in_order_and_states_its_licence(cli, vocabulary):
    assert "non-commercial" in cli("evaluate", "--baseline", "lead1", "--task", "gazeta_v1").err
    assert list(Source(task="gazeta_v1").examples("val")) == [
        (row["text"], [row["summary"]]) for row in ROWS[1:30:3]
    ]
    assert list(Source(task="gazeta_v2_headlines").examples(None)) == [
        (row["text"], [row["title"]]) for row in ROWS[2::3]
    ]
    plain = Source(task="gazeta_v2_text").cache(vocabulary, TEXT)
    assert texts_of(plain) == text_of(ROWS[::3]) and "test" not in plain.splits


def test_a_local_gazeta_is_read_anew_when_it_changes(hub, tmp_path):
    for rows in ROWS[:9], ROWS[9:18]:
        for name, body in gazeta_files(rows).items():
            (tmp_path / name).write_bytes(body)
        assert [
            text for text, _ in Source(task="gazeta_v2", task_dir=str(tmp_path)).examples("test")
        ] == text_of(rows[2::3])
    assert not hub.asked


def parquet_files(names):
    """Gazeta in four files, two of them for training, with its dates as timestamps."""
    for name, rows in zip(names, [ROWS[:3], ROWS[3:6], ROWS[6:8], ROWS[8:10]], strict=True):
        rows = [row | {"date": datetime.datetime(2019, 6, 1)} for row in rows]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
        yield f"{name}.parquet", file.getvalue()


def test_a_local_gazeta_may_be_parquet(hub, tmp_path):
    for name, body in parquet_files(["train/0000", "train/0001", "validation/0000", "test/0000"]):
        (path := tmp_path / "copy/default" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
    source = Source(task="gazeta_v2", task_dir=str(tmp_path / "copy"))
    assert [text for text, _ in source.examples("train")] == text_of(ROWS[:6])
    path.unlink()
    with pytest.raises(UserError, match="no test split"):
        list(source.examples("train"))


def test_gazeta_on_the_hub_may_be_parquet(hub):
    names = [
        "train-00000-of-00002",
        "train-00001-of-00002",
        "validation-00000-of-00001",
        "test-00000-of-00001",
    ]
    files = dict(parquet_files(f"data/{name}" for name in names))
    listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in ["README.md", *files]]
    hub.files = {f"IlyaGusev/gazeta/resolve/{V2}/{name}": body for name, body in files.items()}
    hub.files[f"/api/datasets/IlyaGusev/gazeta/tree/{V2}"] = json.dumps(listing).encode()
    assert [text for text, _ in Source(task="gazeta_v2").examples("train")] == text_of(ROWS[:6])


def test_published_rows_are_never_rewritten(hub, tmp_path):
    rows = [ROWS[0] | {"text": text, "summary": "NA"} for text in ("<p>Раз</p>", "NULL") for _ in range(3)]
    for name, body in (gazeta_files(rows) | {"c4-train.00000-of-01024.json": lines(rows)}).items():
        (tmp_path / name).write_bytes(body)
    gazeta, c4 = (Source(task=task, task_dir=str(tmp_path)) for task in ("gazeta_v2", "c4_en_text"))
    assert list(gazeta.examples("test")) == [("<p>Раз</p>", ["NA"]), ("NULL", ["NA"])]
    assert [row.text("text") for row in c4.row_files()[0].rows()] == text_of(rows)


@pytest.mark.parametrize("task", ["gazeta_v1_text", "mc4_ru_text"])
@pytest.mark.parametrize("fault", ["cut", "missing"])
def test_a_failed_download_says_what_to_do_and_leaves_no_half_file(
    cli, hub, vocabulary_file, tmp_path, monkeypatch, task, fault
):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    command = [
        "data",
        "cache",
        "--task",
        task,
        "--max-shards",
        1,
        "--vocab",
        vocabulary_file,
        "--out",
        tmp_path / "out",
    ]
    files, hub.cut, hub.files = (
        hub.files,
        100 if fault == "cut" else None,
        hub.files if fault == "cut" else {},
    )
    message = cli(*command, status=2).err.splitlines()[-1]
    assert "Cannot download" in message and "--task-dir" in message
    assert not [path for path in (tmp_path / "hub").rglob("*.json*") if "snapshots" in path.parts]
    hub.cut, hub.files = None, files
    cli(*command)
    assert texts_of(TokenCache(tmp_path / "out")) == text_of(ROWS[:30:3] if "gazeta" in task else ROWS[30:50])


def test_only_the_first_shards_of_c4_are_fetched_and_only_once(hub, vocabulary):
    with pytest.raises(UserError, match=r"1032 files.*--max-shards"):
        Source(task="c4_en_text").cache(vocabulary, TEXT)
    cache = Source(task="c4_en_text", max_shards=2).cache(vocabulary, TEXT)
    assert (texts_of(cache), texts_of(cache, "validation")) == (text_of(ROWS[:20]), text_of(ROWS[20:24]))
    hub.asked.clear()
    assert (
        Source(task="c4_en_span_corruption", max_shards=2).cache(vocabulary, TEXT).splits["train"].digest
        == cache.splits["train"].digest
    )


def test_more_shards_of_c4_reuse_those_that_are_built_and_no_raw_file_stays(
    cli, hub, vocabulary, vocabulary_file, tmp_path
):
    def downloads():
        return [path.rpartition("/")[2][:14] for path in dict.fromkeys(hub.asked) if "c4-train" in path]

    Source(task="c4_en_text", max_shards=1).cache(vocabulary, TEXT)
    hub.asked.clear()
    whole = Source(task="c4_en_text", max_shards=2).cache(vocabulary, TEXT)
    assert (texts_of(whole), downloads()) == (text_of(ROWS[:20]), ["c4-train.00001"])
    arguments = [
        "data",
        "cache",
        "--task",
        "c4_en_text",
        "--vocab",
        vocabulary_file,
        "--out",
        tmp_path / "own",
    ]
    for shards, fetched in (1, ["c4-train.00000"]), (2, ["c4-train.00001"]), (1, []), (2, []):
        hub.asked.clear()
        cli(*arguments, "--max-shards", shards)
        assert (texts_of(TokenCache(tmp_path / "own")), downloads()) == (
            text_of(ROWS[: 10 * shards]),
            fetched,
        )
    assert not list(tmp_path.rglob("*.json.gz"))


def test_the_listed_names_are_those_that_are_registered(process):
    assert (
        sorted(tasks.registry.IDENTITIES)
        == process("list", without=["tensorflow"]).out.partition("--task:")[2].split()
    )


def test_a_local_copy_of_c4_is_read_without_romanized_russian(hub, vocabulary, tmp_path):
    for name, rows in C4_FILES.items():
        (tmp_path / "c4" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "c4" / name).write_bytes(gzip.compress(lines(rows)))
    for folder in "c4", "c4/multilingual":
        cache = Source(task="mc4_ru_text", task_dir=str(tmp_path / folder)).cache(vocabulary, TEXT)
        assert (texts_of(cache), texts_of(cache, "validation")) == (
            text_of(ROWS[30:50]),
            text_of(ROWS[50:55]),
        )
    with pytest.raises(UserError, match="check --task-dir"):
        Source(task="c4_en_text", task_dir=str(tmp_path / "c4/multilingual")).cache(vocabulary, TEXT)
    assert not hub.asked


@pytest.mark.parametrize(
    ("task", "config", "split"), [("c4_en_text", "en", "train"), ("mc4_ru_text", "multilingual", "ru")]
)
def test_a_prepared_tfds_folder_is_read(hub, vocabulary, tmp_path, task, config, split):
    folder = tmp_path / "tfds/c4" / config / "3.1.0"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "url": tfds.features.Text()})
    for number in range(2):
        with tf.io.TFRecordWriter(str(folder / f"c4-{split}.tfrecord-0000{number}-of-00002")) as writer:
            for row in ROWS[5 * number : 5 * number + 5]:
                writer.write(features.serialize_example({"text": row["text"], "url": ""}))
    infos = [tfds.core.SplitInfo(split, [5, 5], 0)]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=infos, version="3.1.0")
    assert texts_of(Source(task=task, task_dir=str(tmp_path / "tfds")).cache(vocabulary, TEXT)) == text_of(
        ROWS[:10]
    )
    assert not hub.asked


@pytest.mark.parametrize("objective", ["span_corruption", "denoising", "gap_sentences"])
def test_seqio_itself_yields_noised_examples_with_fresh_noise_each_epoch(
    vocabulary_file, vocabulary, tmp_path, objective
):
    (tmp_path / "c4-ru.tfrecord-00000-of-04096.json.gz").write_bytes(gzip.compress(lines(ROWS[:20])))
    tasks.configure(vocabulary=vocabulary_file, folder=tmp_path)

    def examples(seed, epochs=1):
        task = seqio.get_mixture_or_task(f"mc4_ru_{objective}")
        dataset = task.get_dataset(
            {"inputs": 128, "targets": 128}, shuffle=False, seed=seed, num_epochs=epochs
        )
        return [(row["inputs"].tolist(), row["targets"].tolist()) for row in dataset.as_numpy_iterator()]

    first = examples(0)
    mark = vocabulary.token_id(
        {"span_corruption": "<extra_id_0>", "denoising": "<mask>", "gap_sentences": "<mask_1>"}[objective]
    )
    assert np.mean([mark in inputs for inputs, _ in first]) > 0.7
    assert all(inputs[-1] == targets[-1] == 1 for inputs, targets in first)
    assert examples(0) == first != examples(1)
    assert examples(0, 2)[len(first) :] != first
    if objective == "denoising":
        assert [vocabulary.decode(targets) for _, targets in first] == text_of(ROWS[:20])


def test_seqio_needs_no_vocabulary_to_be_set():
    task = seqio.get_mixture_or_task("gazeta_v1")
    row = next(task.get_dataset({"inputs": 1024, "targets": 256}, "test", shuffle=False).as_numpy_iterator())
    assert task.output_features["targets"].vocabulary.decode(row["targets"]) == ROWS[2]["summary"]
