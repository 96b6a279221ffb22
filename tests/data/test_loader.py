"""Worker processes make the batches that one thread makes."""

import json
import subprocess
import sys

SCRIPT = """
import json, sys, threading, time
import numpy as np, psutil
from pathlib import Path
from t5x_ru.data.batch import Lengths, by_name
from t5x_ru.data.cache import TokenCache
from t5x_ru.data.feature_converters import ObjectiveConverter
from t5x_ru.data.loader import batch_shapes, prefetched_batches
from t5x_ru.data.mixing import Mixture
from t5x_ru.data.objectives import Denoising
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.data.stream import RowStream
from t5x_ru.parallel.sharding import make_mesh

def signal_each_worker_at_once(seen=set()):
    while len(seen) < 2:
        for child in set(psutil.Process().children()) - seen:
            if "spawn_main" in str(child.cmdline()):
                seen.add(child), child.terminate()
        time.sleep(0.02)

print("started")
cache, lengths = TokenCache(Path(sys.argv[1])), Lengths(64, 64)
tokens = SpecialTokens(cache.vocabulary, cache.vocabulary.size)
converter = ObjectiveConverter(cache.vocabulary.templates, lengths, Denoising(), tokens)
stream = Mixture([RowStream(cache.splits["train"], converter, True, [0])], [1], lengths)
shapes = batch_shapes(8, 2, lengths.features, make_mesh())
steps = range(3, 10**6), lambda step: step + 1
for workers in 0, 2:
    with prefetched_batches(stream, *steps, shapes, lengths.features, by_name, workers) as batches:
        threading.Thread(target=signal_each_worker_at_once, daemon=True).start()
        print(json.dumps([np.asarray(next(batches)[0]["inputs"]).ravel().tolist() for _ in range(5)]))
print(json.dumps(stream.batch(range(24, 64))["inputs"].reshape(5, -1).tolist()))
"""


def test_workers_change_no_batch_outlive_a_signal_and_do_not_run_the_script_again(
    token_cache, tmp_path, monkeypatch
):
    (script := tmp_path / "unguarded.py").write_text(SCRIPT)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    done = subprocess.run([sys.executable, script, token_cache], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    _, thread, processes, expected = done.stdout.splitlines()
    assert json.loads(thread) == json.loads(processes) == json.loads(expected)
