"""The rows of the data benchmark that are not commands: reading a cache, and what peers do in our place.

Each is a function of a folder that `benchmark_data.py` has filled, and returns what it counted.
"""

import contextlib
import functools
import itertools
import json
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

BATCH, INPUT_TOKENS, MOST_ROWS = 128, 512, 40_000

Work = Callable[[], int]
_OPEN = contextlib.ExitStack()


def texts(folder: Path) -> Iterator[str]:
    for path in sorted((folder / "corpus").glob("train*")):
        with path.open(encoding="utf-8") as file:
            yield from (json.loads(line)["text"] for line in file)


def _stream(folder: Path, name: str) -> Any:
    from t5x_ru.data.batch import Lengths
    from t5x_ru.data.cache import TokenCache
    from t5x_ru.data.feature_converters import ObjectiveConverter, target_length
    from t5x_ru.data.mixing import Mixture
    from t5x_ru.data.objectives import OBJECTIVES
    from t5x_ru.data.objectives.special_tokens import SpecialTokens
    from t5x_ru.data.stream import RowStream

    cache, objective = TokenCache(folder / "cache"), OBJECTIVES[name]()
    templates, special = cache.vocabulary.templates, SpecialTokens(cache.vocabulary, cache.vocabulary.size)
    lengths = Lengths(INPUT_TOKENS, target_length(objective, templates, INPUT_TOKENS))
    converter = ObjectiveConverter(templates, lengths, objective, special)
    return Mixture([RowStream(cache.splits["train"], converter, True, [0])], [1], converter.lengths)


def rows(folder: Path, name: str) -> Work:
    stream = _stream(folder, name)
    starts = range(0, min(stream.rows_per_epoch, MOST_ROWS), BATCH)
    return lambda: sum(len(stream.batch(range(start, start + BATCH))["inputs"]) for start in starts)


def windows(folder: Path) -> Work:
    """Reads every 50th row of two epochs, and so passes through each of their shuffling windows."""

    def read() -> int:
        stream = _stream(folder, "denoising")  # which packs the first window
        return sum(bool(stream.row(position)) for position in range(0, 2 * stream.rows_per_epoch, 50))

    return read


def loader(folder: Path, workers: str) -> Work:
    from t5x_ru.data.batch import by_name
    from t5x_ru.data.loader import batch_shapes, prefetched_batches
    from t5x_ru.parallel.sharding import make_mesh

    stream = _stream(folder, "denoising")
    shapes = batch_shapes(BATCH, 1, features := stream.lengths.features, make_mesh())
    batches = _OPEN.enter_context(
        prefetched_batches(stream, range(1, 10**9), int, shapes, features, by_name, int(workers))
    )
    list(itertools.islice(batches, 32))
    return lambda: BATCH * sum(1 for _ in itertools.islice(batches, 200))


def sentencepiece_encode(folder: Path) -> Work:
    import sentencepiece

    processor, stream = sentencepiece.SentencePieceProcessor(str(folder / "vocab.model")), texts(folder)
    chunks = iter(lambda: list(itertools.islice(stream, 256)), [])
    return lambda: sum(len(processor.encode(chunk)) for chunk in chunks)


def datasketch_minhash(folder: Path) -> Work:
    """Only makes the signatures, which is less than finding the pairs."""
    from datasketch import MinHash

    def shingles(text: str) -> list[bytes]:
        words = text.lower().split()
        return [" ".join(words[start : start + 3]).encode() for start in range(len(words) - 2)]

    return lambda: sum(1 for _ in MinHash.generator(map(shingles, texts(folder)), num_perm=256))


def rouge_score(folder: Path) -> Work:
    """Gives 4 of the 14 metrics of `evaluate`, and nothing that reads the documents."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(
        ["rouge1", "rouge2", "rougeL", "rougeLsum"], tokenizer=types.SimpleNamespace(tokenize=str.split)
    )
    lines = (folder / "scored.jsonl").read_text("utf-8").splitlines()
    return lambda: sum(
        bool(scorer.score(row["summary"], row["prediction"])) for row in map(json.loads, lines)
    )


def seqio_rows(folder: Path) -> Work:
    """Runs t5's span corruption and seqio's packing, on tokens that are in memory already."""
    from t5x_ru.io.environment import quiet_tensorflow

    with quiet_tensorflow():
        import seqio
        import tensorflow as tf
        from t5.data import preprocessors

    vocabulary = seqio.SentencePieceVocabulary(str(folder / "vocab.model"))
    documents = tf.ragged.constant([*map(vocabulary.encode, itertools.islice(texts(folder), 2000))])
    dataset = (
        tf.data.Dataset.from_tensor_slices(documents)
        .map(lambda ids: {"targets": tf.convert_to_tensor(ids)})
        .cache()
        .repeat()
    )
    lengths = {"inputs": INPUT_TOKENS, "targets": 114}
    given = {"sequence_length": lengths, "output_features": dict.fromkeys(lengths, seqio.Feature(vocabulary))}
    for step in preprocessors.span_corruption, seqio.preprocessors.append_eos_after_trim:
        dataset = functools.partial(step, **given)(dataset)
    batches = seqio.EncDecFeatureConverter(pack=True)(dataset, lengths).batch(BATCH).as_numpy_iterator()
    list(itertools.islice(batches, 20))
    return lambda: BATCH * sum(1 for _ in itertools.islice(batches, 60))


if __name__ == "__main__":
    work = globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    start, used = time.perf_counter(), time.process_time()
    with _OPEN:
        print(json.dumps([work(), time.perf_counter() - start, time.process_time() - used]))
