"""Run folders and caches at gs:// paths, against an object store on 127.0.0.1."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import safetensors.numpy

from t5x_ru.errors import UserError
from t5x_ru.io import locking

import tiny
from object_store import ObjectStore
from real import path_of
from runs import QUICK, assert_same_run, finish, logged, two_hosts


@pytest.fixture(scope="module")
def store():
    with ObjectStore() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def routes(store, tmp_path_factory):
    return store.environment(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def cloud(process, routes):
    return lambda *arguments, **settings: process(*arguments, offline=False, **settings, **routes)


@pytest.fixture(scope="module")
def arguments(cloud, store, briefs, vocabulary_file, token_cache):
    cloud("data", "cache", "--data", briefs, "--vocab", vocabulary_file, "--out", "gs://bucket/tokens")
    assert store.files("tokens/") == {
        name: content for name, content in tiny.contents(token_cache).items() if name[0] != "."
    }
    mixture = [{"objective": "gap_sentences"}, {"objective": "summaries"}]
    lengths = "--gin.TASK_FEATURE_LENGTHS={'inputs': 96, 'targets': 48}"
    return [
        "pretrain",
        *QUICK,
        lengths,
        f"--gin.MIXTURE={mixture}",
        "--gin.CHECKPOINT_PERIOD=2",
        "--gin.DECAY_STEPS=9",
    ]


def download(store, prefix, folder):
    for name, content in store.files(prefix).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_a_run_in_a_bucket_resumes_past_damage_without_tensorflow_as_a_local_one(
    cli, cloud, store, arguments, token_cache, tmp_path
):
    remote = [*arguments, "--data", "gs://bucket/tokens", "--out", "gs://bucket/runs/one"]
    store.reads.clear()
    cloud(*remote, "--steps", 6, without=["tensorflow"])
    assert store.reads.count("tokens/train-00000-000.inputs") <= 2  # once for each part, not for each example
    store.objects["runs/one/checkpoints/6/parameters/embedding.table/c/0/0"] = b"cut", 1
    copied = json.dumps({"commit_timestamp_nsecs": 1}).encode()
    store.objects["runs/one/checkpoints/7/_CHECKPOINT_METADATA"] = copied, 1
    store.objects["runs/one/checkpoints/8/parameters/_METADATA"] = b"left by a save that never ended", 1
    err = cloud(*remote, "--steps", 9, without=["tensorflow"]).err
    assert "Resuming after step 4" in err and "Traceback" not in err
    run = download(store, "runs/one/", tmp_path / "copy")
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["6.damaged", "7.damaged", "8", "9"]
    assert len(list(run.glob("tensorboard/*"))) == 2 and not (run / ".lock").exists()
    cli(*arguments, "--data", token_cache, "--out", tmp_path / "local", "--steps", 9)
    assert_same_run(run, tmp_path / "local")
    cloud("export", "gs://bucket/runs/one", tmp_path / "export", without=["tensorflow"])


def test_a_t5x_checkpoint_is_read_from_a_bucket(cloud, store, vocabulary_file, tmp_path):
    import flax
    import numpy as np
    import tensorstore

    state = flax.serialization.msgpack_restore(path_of("t5x/test_t5_tiny.checkpoint_0").read_bytes())
    folder, embedder = tmp_path / "t5x/checkpoint_7", state["optimizer"]["target"]["token_embedder"]
    table, embedder["embedding"] = np.float32(embedder["embedding"]), "PLACEHOLDER://table"
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder / "table")}}
    tensorstore.open(spec, create=True, dtype=table.dtype, shape=table.shape).result()[...] = table
    (folder / "checkpoint").write_bytes(flax.serialization.msgpack_serialize(state))
    shutil.copy(vocabulary_file, folder.with_name("spiece.model"))
    for name, content in tiny.contents(tmp_path).items():
        store.objects[name] = content, 1
    cloud("export", "gs://bucket/t5x", tmp_path / "export")
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "export/model.safetensors")["shared.weight"], table
    )


def test_a_bucket_that_does_not_exist_is_named(cloud, token_cache):
    result = cloud("finetune", "--data", token_cache, "--out", "gs://typo/run", *QUICK, status=2)
    assert "gs://typo/" in result.err and "check the bucket's name" in result.err


@pytest.mark.slow
def test_two_hosts_share_a_run_through_a_bucket(cloud, routes, arguments, store, token_cache, tmp_path):
    remote = [*arguments, "--data", "gs://bucket/tokens", "--out", "gs://bucket/runs/two"]
    with two_hosts(
        *remote, "--steps", 5, "--gin.MESH={'fsdp': 4}", "--gin.EVAL_PERIOD=5", **routes
    ) as children:
        finish(children)
    with two_hosts(
        *arguments, "--data", token_cache, "--out", tmp_path, "--steps", 5, "--gin.MESH={'fsdp': 4}"
    ) as children:
        finish(children)
    lines = map(json.loads, store.files("runs/two/")["metrics.jsonl"].splitlines())
    assert {line["step"]: line["loss"] for line in lines if "loss" in line} == logged(tmp_path) != {}
    assert "Resuming after step 5" in cloud(*remote, "--steps", 6).err


def test_a_lease_keeps_a_second_job_out_until_its_holder_falls_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.0)
    monkeypatch.setattr(threading.Thread, "start", lambda _: None)  # the test renews it instead
    first, second, third = (locking._Lease(tmp_path / ".lock") for _ in range(3))
    assert first.acquire()
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: first.renew())
        assert not second.acquire()
    first.confirm()
    assert third.acquire()
    with pytest.raises(UserError, match="taken over"):
        first.confirm()


_RACE = """
import sys
from t5x_ru.io import locking
from t5x_ru.io.buckets import locate

locking._LEASE_SECONDS = 0.0
locking._Lease._renew = lambda self: self._released.wait()
first, second = (locking._Lease(locate(sys.argv[1]) / ".lock") for _ in range(2))
write, won = second._replace, []
# The first job starts between the second's look at the free lock and its write.
second._replace = lambda *arguments: (won.append(first.acquire()), write(*arguments))
won.append(second.acquire())
first.confirm()
first.release()
print(won, bool(first._read().value))
"""


@pytest.mark.parametrize("in_bucket", [True, False])
def test_of_two_jobs_that_both_find_the_lock_free_only_one_gets_it(tmp_path, in_bucket):
    with ObjectStore() as store:
        command = [sys.executable, "-c", _RACE, "gs://bucket/run" if in_bucket else tmp_path]
        printed = subprocess.check_output(command, env=os.environ | store.environment(tmp_path), text=True)
        store.shutdown()
    assert printed == "[True, False] False\n"


def test_a_local_run_asks_google_nothing_and_a_later_bucket_gets_the_vms_credentials(
    briefs, vocabulary_file, tmp_path
):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace")
    script = [sys.executable, Path(__file__).parents[1] / "on_a_cloud_vm.py"]
    arguments = [
        "finetune",
        "--data",
        briefs / "test.jsonl",
        "--vocab",
        vocabulary_file,
        "--steps",
        "1",
        *QUICK,
    ]
    cache = {"T5X_RU_CACHE": str(tmp_path / "cache")}
    printed = subprocess.check_output([*isolated, *script, *arguments], cwd=tmp_path, env=os.environ | cache)
    requests = json.loads(printed)
    assert requests["local"] == []
    assert {token for path, token in requests["gs://bucket/run"] if "/b/bucket" in path} == {
        "Bearer of-the-vm"
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "run", "gs://bucket/out"], "needs a local path"),
        (["finetune", "--out", "s3://b/run"], "mount it"),
    ],
)
def test_an_address_never_becomes_a_local_folder(cli, arguments, cause):
    assert cause in cli(*arguments, status=2).err
