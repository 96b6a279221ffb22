"""What a run's model will be given: examples as tokens spell them, and figures that show a mistake."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example, Lengths
from t5x_ru.data.cache import Block
from t5x_ru.data.feature_converters import PairConverter
from t5x_ru.data.objectives import Objective
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.evaluation.summary_statistics import compared_words, new_ngram_shares
from t5x_ru.text.tokenizers.templates import Tokens
from t5x_ru.text.tokenizers.vocabulary import Vocabulary
from t5x_ru.training.dataset import Component, Dataset
from t5x_ru.training.settings import SUMMARIES

_MOST_BLOCKS = 64  # whose lengths are read; the corpus may be huge
_MOST_ROWS = 1000
_MOST_EXAMPLES = 1000  # whose tokens are read
_BINS = 10


def inspect(dataset: Dataset, vocabulary: Vocabulary, embedded: int, shown: int) -> dict[str, Any]:
    """Returns the figures that `t5x-ru data inspect --json` prints. Shares are percentages."""
    stream, special_tokens = dataset.rows, SpecialTokens(vocabulary, embedded)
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
        "parts": [_part(component, vocabulary, special_tokens, shown) for component in dataset.components],
    }


def _part(
    component: Component, vocabulary: Vocabulary, special_tokens: SpecialTokens, shown: int
) -> dict[str, Any]:
    spec, converter, train, validation = component
    blocks = train.blocks[:: -(-len(train.blocks) // _MOST_BLOCKS)]
    sizes = (
        np.concatenate([np.diff(block.ends()[:, :2], axis=0) for block in blocks])
        + vocabulary.templates.sizes
    )
    places = [(block, key) for block in blocks for key in converter.survey(block)[0].tolist()]
    sample = _spread(places, _MOST_EXAMPLES)
    examples = [converter.example(block.shard, key, [index]) for index, (block, key) in enumerate(sample)]
    unknown = [np.concatenate([one[side] for one in examples]) == vocabulary.unk_id for side in (0, 1)]
    whole = [None if spec.objective else _whole(*place) for place in sample]
    figures: dict[str, Any] = {
        "source": str(spec.source),
        "objective": spec.objective.name if spec.objective else SUMMARIES,
        "rate": spec.rate,
        "documents": len(train),
        "validation_documents": len(validation or ()),
        "skipped_blank": train.total("blank"),
        "unknown": _by_feature([100 * flags.sum() / max(len(flags), 1) for flags in unknown]),
        "histograms": {"inputs": _histogram(sizes[:, 0])},
        "examples": [
            _spelt(example, tokens, special_tokens, spec.objective)
            for example, tokens in _spread(list(zip(examples, whole, strict=True)), shown)
        ],
    }
    if not isinstance(
        converter, PairConverter
    ):  # an objective cuts a long document into passages, and loses nothing
        return figures
    figures["histograms"]["targets"] = _histogram(sizes[:, 1])
    lost = sizes - converter.kept(sizes)
    texts, summaries = ([vocabulary.decode(one[side]) for one in whole if one] for side in (0, 1))
    return figures | {
        "truncated": _by_feature(100 * np.mean(lost > 0, axis=0)),
        "tokens_lost": _by_feature(100 * lost.sum(0) / sizes.sum(0)),
        "new_ngrams": new_ngram_shares(map(compared_words, texts), summaries),
        "new_ngrams_as_truncated": new_ngram_shares(
            [compared_words(vocabulary.decode(one[0])) for one in examples], summaries
        ),
    }


def _whole(block: Block, key: list[int]) -> Example:
    return Example(block.shard.read("inputs", *key[:2]), block.shard.read("targets", *key[2:]))


def _spelt(
    example: Example, whole: Example | None, special_tokens: SpecialTokens, objective: Objective | None
) -> dict[str, Any]:
    vocabulary = special_tokens.vocabulary
    spelt: dict[str, Any] = {
        name: _spell(tokens, vocabulary, special_tokens)
        for name, tokens in zip(Lengths._fields, example, strict=False)
    }
    spelt["tokens"] = dict(zip(Lengths._fields, map(len, example), strict=False))
    if whole:
        cut = np.add([*map(len, whole[:2])], vocabulary.templates.sizes) - [*map(len, example[:2])]
        spelt["tokens_cut"] = dict(zip(Lengths._fields, cut.tolist(), strict=True))
    if objective and objective.label_share:
        name_of = ["leave", "pick"].__getitem__ if objective.labels == "sentences" else vocabulary.token_at
        spelt["masked"] = [
            {"place": int(place), "token": name_of(int(label))}
            for place, label in zip(example.label_places, example.labels, strict=True)
        ]
    return spelt


def _spell(tokens: Tokens, vocabulary: Vocabulary, special_tokens: SpecialTokens) -> str:
    """Spells tokens out. Those that are not text, such as masks, stand in ⟦brackets⟧."""
    pieces = []
    ordinary = np.isin(
        tokens, [*special_tokens.ordinary, *(vocabulary.extension.ids if vocabulary.extension else ())]
    )
    for is_text, run in itertools.groupby(
        zip(np.asarray(tokens).tolist(), ordinary, strict=True), lambda one: one[1]
    ):
        ids = [token for token, _ in run]
        if not is_text:
            pieces += [f"⟦{vocabulary.token_at(token)}⟧" for token in ids]
            continue
        # A tokenizer drops the space that a text begins with.
        text = vocabulary.decode(ids)
        spaced = pieces and (vocabulary.token_at(ids[0]) or "").startswith("▁") and not text.startswith(" ")
        pieces.append(" " * bool(spaced) + text)
    return "".join(pieces)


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
