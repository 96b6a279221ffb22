"""Times the commands that need no accelerator, and the loader, at two sizes and beside their peers.

Each row is a process of its own. The corpus is generated: documents of sentences drawn from a real one.
"""

import argparse
import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FILE_BYTES, _SCORED_ROWS_A_MEGABYTE = 100 * 10**6, 100
_COLUMNS = "| Work | Corpus, MB | Seconds | CPU seconds | Peak MB | Rows a second | Rows a CPU second |"


class Row(NamedTuple):
    title: str
    command: str  # of `t5x-ru`; or after "work", a function of `benchmarks.data_work`
    needs: str = "t5x_ru"


_CACHE = "data cache --data corpus --vocab vocab.model --text-only"
ROWS = {
    "vocab": [Row("`vocab train`", "vocab train --data corpus --size 16000 --out out")],
    "cache": [
        Row("`data cache --no-sentences`", f"{_CACHE} --no-sentences --out out"),
        Row("`data cache`", f"{_CACHE} --out cache"),
    ],
    "dedup": [Row("`data dedup --out`", "data dedup --data corpus --out out")],
    "split": [Row("`data split`", "data split --data corpus --out out")],
    "inspect": [Row("`data inspect`", "data inspect --data cache --gin.OBJECTIVE=denoising")],
    "evaluate": [Row("`evaluate`", "evaluate --data scored.jsonl --predictions scored.jsonl")],
    "list": [Row("`list`", "list")],
    "windows": [Row("Every 50th row of two epochs", "work windows")],
    "rows": [
        Row(f"Rows of `{name}`", f"work rows {name}")
        for name in ("span_corruption", "denoising", "gap_sentences", "language_modeling")
    ],
    "loader": [
        Row(f"The loader of `denoising`, `NUM_WORKERS={count}`", f"work loader {count}") for count in (1, 2)
    ],
    "peers": [
        Row("sentencepiece, encoding alone", "work sentencepiece_encode"),
        Row("datasketch, signatures alone", "work datasketch_minhash", "datasketch"),
        Row("rouge-score, 4 metrics", "work rouge_score", "rouge_score"),
        Row("seqio with t5's span corruption, packed", "work seqio_rows", "t5"),
    ],
}


def generate(sentences: list[str], megabytes: int, folder: Path) -> None:
    """Writes the corpus in files of 100 MB, and a file of its first rows with predictions."""
    generator = random.Random(0)

    def lines() -> Iterator[bytes]:
        while True:
            own = generator.choices(sentences, k=generator.randrange(5, 50))
            row = {"text": " ".join(own), "summary": " ".join(generator.sample(own, 2))}
            yield json.dumps(row, ensure_ascii=False).encode() + b"\n"

    (folder / "corpus").mkdir()
    stream, total = lines(), megabytes * 10**6
    for start in range(0, total, _FILE_BYTES):
        with (folder / f"corpus/train-{start // _FILE_BYTES:04}.jsonl").open("wb") as file:
            while file.tell() < min(_FILE_BYTES, total - start):
                file.write(next(stream))
    with (folder / "scored.jsonl").open("w", encoding="utf-8") as scored:
        for _ in range(min(megabytes * _SCORED_ROWS_A_MEGABYTE, 20_000)):
            row = json.loads(next(stream))
            print(json.dumps(row | {"prediction": " ".join(row["text"].split()[:40])}), file=scored)


def measure(row: Row, folder: Path) -> list[str]:
    """Returns a row's cells. The peak is that of all its processes together, sampled ten times a second."""
    import psutil

    first, *rest = words = row.command.split()
    work = [str(Path(__file__).parent / "benchmarks/data_work.py"), *rest[:1], ".", *rest[1:]]
    command = [sys.executable, "-P", *(work if first == "work" else ["-m", "t5x_ru", *words])]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start, peak, used = time.perf_counter(), 0, dict[int, float]()
        child = psutil.Popen(command, cwd=folder, stdout=out, stderr=errors)
        while child.poll() is None:
            try:
                family = [child, *child.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
                used |= {one.pid: sum(one.cpu_times()[:2]) for one in family}
                child.wait(0.1)
            except psutil.Error:  # one has ended, or none has yet
                continue
        seconds, cpu, rates = time.perf_counter() - start, sum(used.values()), ["", ""]
        errors.seek(0), out.seek(0)
        if child.returncode:
            raise SystemExit(f"{row.title} failed:\n{errors.read()}")
        if first == "work":
            count, seconds, own = json.loads(out.read().splitlines()[-1])
            has_workers = rest[0] == "loader"
            cpu, rates = (
                cpu if has_workers else own,
                [f"{count / seconds:,.0f}", "" if has_workers else f"{count / own:,.0f}"],
            )
    return [f"{seconds:.1f}", f"{cpu:.1f}", f"{peak / 1e6:,.0f}", *rates]


def main() -> None:
    from t5x_ru.io.readers.reading import read_rows
    from t5x_ru.text.sentences import split_sentences

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="files of real documents, in the field `text`")
    parser.add_argument("--vocab", type=Path, required=True, help="made by `t5x-ru vocab train`")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200], help="default: 20 200")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    sentences = [one for row in read_rows(options.texts) for one in split_sentences(row.text("text"))]
    print(f"{_COLUMNS}\n{'|---' * (_COLUMNS.count('|') - 1)}|")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["T5X_RU_CACHE"] = scratch
            generate(sentences, megabytes, folder := Path(scratch))
            shutil.copy(options.vocab, folder / "vocab.model")
            if "cache" not in options.only and {"inspect", "windows", "rows", "loader"} & set(options.only):
                measure(ROWS["cache"][1], folder)
            for row in (row for name in ROWS if name in options.only for row in ROWS[name]):
                if importlib.util.find_spec(row.needs):
                    print(
                        f"| {' | '.join([row.title, f'{megabytes:,}', *measure(row, folder)])} |", flush=True
                    )
                subprocess.run(["rm", "-rf", "out"], cwd=folder, check=True)


if __name__ == "__main__":
    main()
