"""Real text, which is kept outside the repository."""

import gzip
import itertools
import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("T5X_RU_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")


def path_of(name):
    if not (FOLDER / name).exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs the real text in {FOLDER / name}; T5X_RU_TEST_DATA names its folder")
    return FOLDER / name


def rows_of(name, count=None):
    with gzip.open(path_of(name), "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in itertools.islice(file, count)]


def c4_documents(count):
    return [row["text"] for row in rows_of("c4/en/c4-validation.00000-of-00001.json.gz", count)]
