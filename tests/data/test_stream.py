import numpy as np
import pytest

from t5x_ru.data import cache, stream
from t5x_ru.data.batch import Lengths
from t5x_ru.data.cache import Document, TokenCache, write_cache
from t5x_ru.data.stream import RowStream
from t5x_ru.errors import UserError
from t5x_ru.text.framing import Frame, Framing

import tiny

FRAMING = Framing(Frame((0,), (1,)), Frame((), (1,)))
LENGTHS = Lengths(32, 12)
EXAMPLES = [(inputs[:-1], targets[:-1]) for inputs, targets in tiny.examples(0, 300, inputs=40, targets=14)]


@pytest.fixture
def split(tmp_path, vocabulary, monkeypatch):
    """Spread over several shards, blocks and windows."""
    monkeypatch.setattr(cache, "_SHARD_TOKENS", 1000)
    monkeypatch.setattr(stream, "BLOCK_EXAMPLES", 32)
    monkeypatch.setattr(stream, "WINDOW_BLOCKS", 3)
    documents = [Document("текст", "кратко", *example) for example in EXAMPLES] + [
        Document(" ", "а", [], [5])
    ]
    write_cache(tmp_path, {"train": documents}, vocabulary, "")
    return TokenCache(tmp_path).splits["train"]


def examples_in(batch):
    return [
        (inputs[input_segments == number].tolist(), targets[target_segments == number].tolist())
        for inputs, input_segments, targets, target_segments in zip(*batch, strict=True)
        for number in range(1, input_segments.max() + 1)
    ]


def test_the_cache_gives_back_each_example(split):
    assert len(split.shards) > 3 and split.blank == 1
    assert [tuple(part.tolist() for part in split[index]) for index in range(len(split))] == EXAMPLES


def test_a_cut_off_cache_is_refused(split):
    path = next(split.folder.glob("*.tokens.npy"))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UserError, match="cut off"):
        TokenCache(split.folder)


@pytest.mark.parametrize("packed", [True, False])
def test_each_epoch_has_every_example_once_with_its_end_token_in_a_new_order(split, packed):
    rows = RowStream(split, LENGTHS, FRAMING, packed, seed=0)
    first, second = (examples_in(rows.batch(n * rows.rows_per_epoch, rows.rows_per_epoch)) for n in (0, 1))
    expected = [([0, *inputs[:30], 1], [*targets[:11], 1]) for inputs, targets in EXAMPLES]
    assert sorted(first) == sorted(second) == sorted(expected)
    assert first != second
    assert (rows.rows_per_epoch < 0.85 * len(EXAMPLES)) == packed


def test_a_row_depends_only_on_its_position_and_the_seed(split):
    whole = RowStream(split, LENGTHS, FRAMING, True, seed=3).batch(0, 600)
    for start in 590, 7, 230:
        part = RowStream(split, LENGTHS, FRAMING, True, seed=3).batch(start, 10)
        np.testing.assert_array_equal(part.inputs, whole.inputs[start : start + 10])
    assert not np.array_equal(
        RowStream(split, LENGTHS, FRAMING, True, seed=4).batch(0, 600).inputs, whole.inputs
    )
