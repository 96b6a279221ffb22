"""Checks t5x_ru on an accelerator in under 8 minutes, and prints each result as it comes.

`kernels` checks and times each attention back end. `job` pretrains a small model, kills and resumes it,
fine-tunes, summarizes and exports it, all through the fused kernel, and compares its losses with those of the
plain path. `speed` benchmarks T5 v1.1 base against compiled PyTorch, and `decoding` the inference engine
against transformers. It needs no hub and no TensorFlow. A CPU rehearses it with the TPU's kernel,
interpreted. It exits with 1 if a part fails or time runs out.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import benchmark
from benchmarks.runner import apart

_STEPS, _CHECKPOINT_PERIOD = 60, 10
_LOSS_TOLERANCE = 0.02  # of the loss, at each step: bfloat16 rounds differently on each path
_SMALL_MODEL = {"embed_dim": 128, "mlp_dim": 256, "num_heads": 2, "head_dim": 64}
_SMALL_MODEL |= {"encoder_layers": 2, "decoder_layers": 2}
_SETTINGS = {"DTYPE": "bfloat16", "BATCH_SIZE": 8, "NUM_MICROBATCHES": 1, "LOG_PERIOD": 1, "EVAL_EXAMPLES": 8}
_SETTINGS |= {"CHECKPOINT_PERIOD": _CHECKPOINT_PERIOD, "LEARNING_RATE": 0.003}
_PLAIN_PATH = ["--gin.ATTENTION=xla", "--gin.UNROLL=False", "--gin.EVAL_PERIOD=0"]


def check_kernels(options: argparse.Namespace) -> bool:
    from t5x_ru.ops.attention import AttentionSpec
    from t5x_ru.ops.autotune import list_candidates, try_backends
    from t5x_ru.ops.backends import PLAIN

    encoder = AttentionSpec(512, 512, 12, 64, "bfloat16", biased=True)
    blocks = {
        "T5's encoder, packed": encoder,
        "T5's encoder, unpacked": encoder._replace(packed=False),
        "T5's decoder, packed": encoder._replace(queries=114, keys=114, causal=True),
        "Cross-attention, packed": encoder._replace(queries=114, biased=False),
        "Heads of 128, packed": encoder._replace(heads=6, head_dim=128),
    }
    rows, passed = 4 if options.platform == "cpu" else 64, True
    print(f"| Block of {rows} rows | Back end | Forward and backward, ms |\n|---|---|---|")
    for title, spec in blocks.items():
        names = list_candidates("auto", "gpu" if options.platform == "gpu" else "tpu", [spec])
        trials = dict(zip(names, try_backends(names, [spec], rows, gradients=True), strict=True))
        for name, (problem, seconds) in trials.items():
            print(f"| {title} | {name} | {problem or f'{1000 * seconds:.2f}'} |", flush=True)
        passed &= any(not trial.problem for name, trial in trials.items() if name != PLAIN)
    return passed


def check_job(options: argparse.Namespace) -> bool:
    fused = [f"--gin.ATTENTION={options.attention}", "--gin.UNROLL=True"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cache = options.data or synthetic_cache(folder / "tokens")
        shared = [
            "--data",
            cache,
            "--steps",
            _STEPS,
            *(f"--gin.{key}={value}" for key, value in _SETTINGS.items()),
        ]
        model = [f"--gin.Architecture.{name}={size}" for name, size in _SMALL_MODEL.items()]
        pretrain = ["pretrain", *shared, "--gin_file", "models/t5_1_1_small.gin", *model]
        pretrain += ["--gin.TASK_FEATURE_LENGTHS={'inputs': 128}"]
        finetune = ["finetune", *shared, "--init", folder / "pretrained"]
        finetune += ["--gin.TASK_FEATURE_LENGTHS={'inputs': 256, 'targets': 64}"]

        kill_after_a_checkpoint(folder / "pretrained", *pretrain, *fused)
        if "Resuming after step" not in (
            notices := t5x_ru(*pretrain, *fused, "--out", folder / "pretrained").stderr
        ):
            raise RuntimeError(f"The killed run did not resume:\n{notices}")
        t5x_ru(*pretrain, *_PLAIN_PATH, "--out", folder / "pretrained_plainly")
        passed = follows(
            "Pretraining, killed and resumed", folder / "pretrained", folder / "pretrained_plainly"
        )
        t5x_ru(*finetune, *fused, "--out", folder / "tuned")
        t5x_ru(*finetune, *_PLAIN_PATH, "--out", folder / "tuned_plainly")
        passed &= follows("Fine-tuning on packed rows", folder / "tuned", folder / "tuned_plainly")

        count = write_documents(cache, folder / "documents.jsonl")
        choices = ["--model", folder / "tuned", "--dtype", "bfloat16", "--attention", options.attention]
        summarized = t5x_ru("summarize", *choices, folder / "documents.jsonl")
        written = [json.loads(line)["prediction"] for line in summarized.stdout.splitlines()]
        print(
            f"Summarizing gives {len(written)} summaries of {count} documents, such as {written[0][:60]!r}."
        )
        t5x_ru("export", folder / "tuned", folder / "export")
        print("The model is exported.")
        return passed and len(written) == count and "passed over" not in summarized.stderr


def check_speed(options: argparse.Namespace) -> bool:
    return not benchmark.main(["--random", "--without", "transformers", "--only", "pretrain"])


def check_decoding(options: argparse.Namespace) -> bool:
    return not benchmark.main(["--random", "--rounds", "1", "--only", "batch", "single"])


def t5x_ru(*arguments: object) -> subprocess.CompletedProcess[str]:
    """Runs a command, and passes on what it says of attention."""
    done = subprocess.run(_command(arguments), capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"`t5x-ru {arguments[0]}` failed:\n{done.stderr[-4000:]}")
    for line in dict.fromkeys(done.stderr.splitlines()):
        if "passed over" in line or "Checked" in line:
            print(f"  {arguments[0]}: {line}", flush=True)
    return done


def kill_after_a_checkpoint(run: Path, *arguments: object) -> None:
    """The run cannot end first, as each save waits for the one before."""
    with (
        tempfile.TemporaryFile("w+") as notices,
        subprocess.Popen(_command((*arguments, "--out", run)), stderr=notices) as child,
    ):
        while not (run / "checkpoints" / str(_CHECKPOINT_PERIOD)).exists():
            if child.poll() is not None:
                notices.seek(0)
                raise RuntimeError(f"`t5x-ru {arguments[0]}` failed:\n{notices.read()[-4000:]}")
            time.sleep(0.01)
        child.kill()


def follows(title: str, run: Path, plain: Path) -> bool:
    """Tells whether a run's loss falls, and stays near that of the plain path at every step."""
    from t5x_ru.training.logs import read_log

    ours, theirs = ([line["loss"] for line in read_log(one) if "loss" in line] for one in (run, plain))
    gap = max(abs(one - other) / other for one, other in zip(ours, theirs, strict=True))
    print(
        f"{title}: the loss goes from {ours[0]:.3f} to {ours[-1]:.3f} in {len(ours)} steps, and on the plain "
        f"path from {theirs[0]:.3f} to {theirs[-1]:.3f}. They differ by {gap:.2%} at most.",
        flush=True,
    )
    return gap <= _LOSS_TOLERANCE and ours[-1] < ours[0]


def synthetic_cache(folder: Path) -> Path:
    """Builds a token cache of synthetic briefs, without the TensorFlow that `data cache` imports."""
    from t5x_ru.data.building import Recipe, SourceFile, build
    from t5x_ru.data.cache import Contents
    from t5x_ru.data.encoding import Document
    from t5x_ru.data.synthetic import briefs
    from t5x_ru.text.tokenizers.vocabulary import Vocabulary
    from t5x_ru.text.tokenizers.vocabulary_training import train_vocabulary

    documents = [Document(row["text"], row["summary"]) for row in briefs(1000)]
    model = folder.with_suffix(".model")
    model.write_bytes(train_vocabulary([text for one in documents for text in one[:2]], 700))
    splits = {"train": documents[50:], "validation": documents[:50]}
    files = [SourceFile(split, 0, functools.partial(iter, part)) for split, part in splits.items()]
    build(folder, Recipe(files, "briefs", Vocabulary.load(model), Contents()))
    return folder


def write_documents(cache: Path, path: Path) -> int:
    from t5x_ru.data.cache import TokenCache
    from t5x_ru.data.holdout import write_rows

    texts = [text for text, _ in TokenCache(cache).splits["validation"].texts()][:8]
    return write_rows(path, [{"text": text} for text in texts])


def _command(arguments: tuple[object, ...]) -> list[str]:
    return [sys.executable, "-m", "t5x_ru", *map(str, arguments)]


PARTS: dict[str, Callable[[argparse.Namespace], bool]] = {
    "kernels": check_kernels,
    "job": check_job,
    "speed": check_speed,
    "decoding": check_decoding,
}


def run_parts(options: argparse.Namespace) -> None:
    os.setpgrp()
    options.platform, hardware = apart(benchmark.find_device)
    options.attention = options.attention or ("cudnn" if options.platform == "gpu" else "pallas")
    print(f"On {hardware}.", flush=True)
    passed, start = True, time.monotonic()
    for name in options.only:
        print(f"\n## {name}\n", flush=True)
        try:
            result = apart(PARTS[name], options)  # which frees the accelerator for the next
        except Exception:  # the other parts may still have something to tell
            traceback.print_exc()
            result = False
        print(
            f"\n{name}: {'passed' if result else 'FAILED'}, {time.monotonic() - start:.0f} s in.", flush=True
        )
        passed &= result
    sys.exit(not passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--data", type=Path, help="a token cache with summaries and a validation split (default: synthetic)"
    )
    parser.add_argument("--attention", help="the kernel of the job (default: cudnn on a GPU, else pallas)")
    parser.add_argument("--seconds", type=int, default=470, help="after which it stops (default: 470)")
    options = parser.parse_args()
    process = multiprocessing.get_context("spawn").Process(target=run_parts, args=[options])
    process.start()
    with contextlib.suppress(KeyboardInterrupt):
        process.join(options.seconds)
    if process.exitcode is not None:
        return process.exitcode
    assert process.pid
    os.killpg(process.pid, signal.SIGKILL)
    print("Stopped before the end; give --only the parts that are left.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
