import collections
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from t5x_ru.data import building, cache, encoding, fetching, stream
from t5x_ru.data.batch import Lengths
from t5x_ru.data.building import Recipe, SourceFile, build
from t5x_ru.data.cache import Contents, TokenCache
from t5x_ru.data.encoding import Document
from t5x_ru.data.feature_converters import ObjectiveConverter, PairConverter
from t5x_ru.data.mixing import Mixture
from t5x_ru.data.objectives import SpanCorruption
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.data.shards import StoredShard
from t5x_ru.data.stream import RowStream
from t5x_ru.text.tokenizers.templates import Template, Templates

import tiny

LENGTHS = Lengths(32, 12)
PAIRS = PairConverter(Templates(Template((0,), (1,)), Template((), (1,))), LENGTHS)
EXAMPLES = [(inputs[:-1], targets[:-1]) for inputs, targets in tiny.examples(0, 300, inputs=40, targets=14)]


@pytest.fixture
def split(tmp_path, vocabulary, monkeypatch):
    """Spread over several shards, blocks and windows."""
    monkeypatch.setattr(building, "_SHARD_TOKENS", 1000)
    monkeypatch.setattr(encoding, "_CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(cache, "BLOCK_DOCUMENTS", 32)
    monkeypatch.setattr(stream, "WINDOW_BLOCKS", 3)
    documents = [Document("текст", "кратко", example) for example in EXAMPLES] + [Document(" ", "а")]
    build(tmp_path, Recipe([SourceFile("train", 0, lambda: documents)], "made up", vocabulary, Contents()))
    split = TokenCache(tmp_path).splits["train"]
    assert len(split.shards) > 3 and split.total("blank") == 1
    return split


def examples_in(batch):
    return [
        (inputs[input_segments == number].tolist(), targets[target_segments == number].tolist())
        for inputs, input_segments, targets, target_segments in zip(*batch.values(), strict=True)
        for number in range(1, input_segments.max() + 1)
    ]


def rows_of(split, converter=PAIRS, packed=True, seed=0):
    return Mixture([RowStream(split, converter, packed, [seed])], [1], LENGTHS)


@pytest.mark.parametrize("packed", [True, False])
def test_each_epoch_has_every_example_once_with_its_frame_in_a_new_order(split, packed):
    batch = rows_of(split, packed=packed).batch(range(600))
    found, expected = (
        examples_in(batch),
        [([0, *inputs[:30], 1], [*targets[:11], 1]) for inputs, targets in EXAMPLES],
    )
    assert sorted(found[:300]) == sorted(found[300:600]) == sorted(expected)
    assert found[:300] != found[300:600]
    assert (len(found) > 700) == packed


def test_shuffling_reaches_across_shards(split):
    shard_of = np.repeat(range(len(split.shards)), [shard.entry["documents"] for shard in split.shards])
    place = {tuple(inputs[:30]): shard_of[index] for index, (inputs, _) in enumerate(EXAMPLES)}
    assert len({place[tuple(inputs[1:-1])] for inputs, _ in examples_in(rows_of(split).batch(range(12)))}) > 1


@pytest.mark.parametrize("noised", [False, True])
def test_a_row_depends_only_on_its_position_and_the_seed(split, vocabulary, noised):
    converter = (
        ObjectiveConverter(
            PAIRS.templates, LENGTHS, SpanCorruption(), SpecialTokens(vocabulary, vocabulary.size)
        )
        if noised
        else PAIRS
    )
    whole = rows_of(split, converter, seed=3).batch(range(600))
    for start in 590, 7, 230:
        np.testing.assert_array_equal(
            rows_of(split, converter, seed=3).batch(range(start, start + 10))["inputs"],
            whole["inputs"][start : start + 10],
        )
    assert not np.array_equal(rows_of(split, converter, seed=4).batch(range(600))["inputs"], whole["inputs"])
    if noised:  # each passage comes round about three times, with fresh noise
        assert len(np.unique(whole["inputs"], axis=0)) > 590


def test_a_stored_cursor_gives_the_same_rows_without_going_through_those_before(split, monkeypatch):
    unbroken = rows_of(split)
    unbroken.batch(range(2000))
    resumed, surveyed = rows_of(split), []
    resumed.seek([list(cursor) for cursor in unbroken.cursors])
    monkeypatch.setattr(
        RowStream, "_after", lambda *given, real=RowStream._after: surveyed.append(given) or real(*given)
    )
    found = resumed.batch(range(2000, 2005))
    assert len(surveyed) <= 3 and resumed.cursors[0].epoch > 5
    np.testing.assert_array_equal(found["inputs"], unbroken.batch(range(2000, 2005))["inputs"])


def test_a_mixture_gives_each_stream_its_share_of_every_batch_and_its_rows_in_order():
    class Counting(collections.namedtuple("Counting", "name")):
        rows_per_epoch = 1

        def row(self, position):
            return self.name, position

    mixture = Mixture([*map(Counting, "abc")], [5, 2, 1], LENGTHS)
    rows = [mixture.row(position) for position in range(250_000)]
    for name, share in zip("abc", [5 / 8, 2 / 8, 1 / 8], strict=True):
        taken = [position for owner, position in rows if owner == name]
        assert taken == list(range(round(250_000 * share)))
        assert all(
            abs(sum(owner == name for owner, _ in rows[start : start + 64]) - 64 * share) <= 1
            for start in range(0, 640, 7)
        )


def test_each_share_of_a_bucket_fetches_its_own_tokens_and_together_they_make_every_row(split, monkeypatch):
    whole = rows_of(split)
    positions = range(2 * whole.rows_per_epoch)
    expected, found, fetched = [examples_in(whole.batch([one])) for one in positions], [], []
    read = StoredShard.read_narrow

    def watched(shard, array, start, stop):
        own.update([(shard.entry["name"], start)] * (array == "inputs"))
        return read(shard, array, start, stop)

    monkeypatch.setattr(cache, "in_bucket", lambda _: True)
    monkeypatch.setattr(StoredShard, "read_narrow", watched)
    monkeypatch.setattr(
        fetching, "_pool", lambda: SimpleNamespace(apply_async=lambda work, given: work(*given))
    )
    for number in range(3):
        fetched.append(own := set())
        (part := rows_of(dataclasses.replace(split))).share(stream.Share(number, 3))
        found.append([examples_in(part.batch([one])) for one in positions])
    assert [first + second + third for first, second, third in zip(*found, strict=True)] == expected
    assert sum(map(len, fetched)) == len(set().union(*fetched)) == len(split.blocks) and all(fetched)
