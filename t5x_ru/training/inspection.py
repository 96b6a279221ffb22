"""What a run's model will be given: examples as tokens spell them, and figures that show a mistake."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example, Lengths
from t5x_ru.data.cache import Block
from t5x_ru.data.views import Pairs
from t5x_ru.evaluation.traits import new_ngram_shares
from t5x_ru.objectives import Objective
from t5x_ru.objectives.marks import Marks
from t5x_ru.text.framing import Tokens
from t5x_ru.text.vocabulary import Vocabulary
from t5x_ru.training.diet import Diet, Feed
from t5x_ru.training.settings import SUMMARIES

_MOST_BLOCKS = 64  # whose lengths are read; the corpus may be huge
_MOST_ROWS = 10_000
_MOST_EXAMPLES = 1000  # whose tokens are read
_BINS = 10


def inspect(diet: Diet, vocabulary: Vocabulary, embedded: int, shown: int) -> dict[str, Any]:
    """The figures that `t5x-ru data inspect --json` prints. Shares are percentages."""
    stream, marks = diet.rows, Marks(vocabulary, embedded)
    count = min(stream.rows_per_epoch, _MOST_ROWS)
    rows = np.array(
        [
            [len(row), *np.sum([[*map(len, one[:2])] for one in row], 0)]
            for row in map(stream.row, range(count))
        ]
    )
    padding = 100 * (stream.lengths - rows[:, 1:].mean(0)) / np.maximum(stream.lengths, 1)
    return {
        "lengths": stream.lengths._asdict(),
        "rows_per_epoch": stream.rows_per_epoch,
        "examples_per_row": rows[:, 0].mean(),
        "padded": _by_feature(padding),
        "parts": [_part(feed, vocabulary, marks, shown) for feed in diet.feeds],
    }


def _part(feed: Feed, vocabulary: Vocabulary, marks: Marks, shown: int) -> dict[str, Any]:
    part, view, train, validation = feed
    blocks = train.blocks[:: -(-len(train.blocks) // _MOST_BLOCKS)]
    sizes = (
        np.concatenate([np.diff(block.ends()[:, :2], axis=0) for block in blocks]) + vocabulary.framing.sizes
    )
    places = [(block, key) for block in blocks for key in view.survey(block)[0].tolist()]
    sample = _spread(places, _MOST_EXAMPLES)
    examples = [view.example(block.shard, key, [index]) for index, (block, key) in enumerate(sample)]
    unknown = [np.concatenate([one[side] for one in examples]) == vocabulary.unk_id for side in (0, 1)]
    whole = [None if part.objective else _whole(*place) for place in sample]
    figures: dict[str, Any] = {
        "source": str(part.source),
        "objective": part.objective.name if part.objective else SUMMARIES,
        "rate": part.rate,
        "documents": len(train),
        "validation_documents": len(validation or ()),
        "skipped_blank": train.total("blank"),
        "unknown": _by_feature([100 * flags.sum() / max(len(flags), 1) for flags in unknown]),
        "histograms": {"inputs": _histogram(sizes[:, 0])},
        "examples": [
            _spelt(example, tokens, marks, part.objective)
            for example, tokens in _spread(list(zip(examples, whole, strict=True)), shown)
        ],
    }
    if not isinstance(view, Pairs):  # an objective cuts a long document into passages, and loses nothing
        return figures
    figures["histograms"]["targets"] = _histogram(sizes[:, 1])
    lost = sizes - view.kept(sizes)
    texts, summaries = ([vocabulary.decode(one[side]) for one in whole if one] for side in (0, 1))
    return figures | {
        "truncated": _by_feature(100 * np.mean(lost > 0, axis=0)),
        "tokens_lost": _by_feature(100 * lost.sum(0) / sizes.sum(0)),
        "new_ngrams": new_ngram_shares(texts, summaries),
        "new_ngrams_as_truncated": new_ngram_shares(
            [vocabulary.decode(one[0]) for one in examples], summaries
        ),
    }


def _whole(block: Block, key: list[int]) -> Example:
    return block.shard.read("inputs", *key[:2]), block.shard.read("targets", *key[2:])


def _spelt(
    example: Example, whole: Example | None, marks: Marks, objective: Objective | None
) -> dict[str, Any]:
    vocabulary = marks.vocabulary
    spelt: dict[str, Any] = {
        name: _spell(tokens, vocabulary, marks)
        for name, tokens in zip(Lengths._fields, example, strict=False)
    }
    spelt["tokens"] = dict(zip(Lengths._fields, map(len, example), strict=False))
    if whole:
        cut = np.add([*map(len, whole)], vocabulary.framing.sizes) - [*map(len, example)]
        spelt["tokens_cut"] = dict(zip(Lengths._fields, cut.tolist(), strict=True))
    for table in example[2:]:
        name_of = (
            ["leave", "pick"].__getitem__
            if objective and objective.labels == "sentences"
            else vocabulary.token_at
        )
        spelt["masked"] = [{"place": at, "token": name_of(label)} for at, label in np.asarray(table).tolist()]
    return spelt


def _spell(tokens: Tokens, vocabulary: Vocabulary, marks: Marks) -> str:
    """Tokens that are not text, such as masks, stand in ⟦brackets⟧."""
    parts = []
    ordinary = np.isin(tokens, [*marks.ordinary, *(vocabulary.extension.ids if vocabulary.extension else ())])
    for is_text, run in itertools.groupby(
        zip(np.asarray(tokens).tolist(), ordinary, strict=True), lambda one: one[1]
    ):
        ids = [token for token, _ in run]
        if not is_text:
            parts += [f"⟦{vocabulary.token_at(token)}⟧" for token in ids]
            continue
        # A tokenizer drops the space that a text begins with.
        text = vocabulary.decode(ids)
        spaced = parts and (vocabulary.token_at(ids[0]) or "").startswith("▁") and not text.startswith(" ")
        parts.append(" " * bool(spaced) + text)
    return "".join(parts)


def _histogram(lengths: Int[np.ndarray, "documents"]) -> dict[str, Any]:
    """Bins of equal width up to the 95th percentile, and one for the rest."""
    low, high = int(lengths.min()), int(np.percentile(lengths, 95))
    width = -(-(high + 1 - low) // _BINS)
    edges = [*range(low, high + 1, width)]
    edges += sorted({min(edges[-1] + width, int(lengths.max()) + 1), int(lengths.max()) + 1})
    counts = np.histogram(lengths, np.subtract(edges, 0.5))[0].tolist()
    return {
        "median": float(np.median(lengths)),
        "bins": [
            {"from": start, "to": stop - 1, "count": count}
            for (start, stop), count in zip(itertools.pairwise(edges), counts, strict=True)
        ],
    }


def _spread(items: list[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _by_feature(values: Any) -> dict[str, float]:
    return dict(zip(Lengths._fields, map(float, values), strict=True))
