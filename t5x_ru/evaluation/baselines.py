"""Summaries that need no model. A model is worth its compute only if it beats them."""

import collections
import itertools
import random
from collections.abc import Callable

import razdel

from t5x_ru.text.sentences import split_sentences
from t5x_ru.text.words import ngrams, words_of


def lead(text: str, count: int) -> str:
    """The first sentences. As in published lead scores, a line break alone does not end one."""
    return " ".join(sentence.text for sentence in itertools.islice(razdel.sentenize(text), count))


def random_sentences(text: str, count: int, seed: int) -> str:
    """In the document's order. The draw depends on the seed and the text alone."""
    sentences = split_sentences(text)
    drawn = random.Random(f"{seed} {text}").sample(range(len(sentences)), min(count, len(sentences)))
    return " ".join(sentences[index] for index in sorted(drawn))


def oracle_indices(sentences: list[str], reference: str) -> list[int]:
    """Adds the sentence that most raises ROUGE-1 plus ROUGE-2, for as long as one does."""
    wanted = [collections.Counter(ngrams(words_of(reference), n)) for n in (1, 2)]
    words = [words_of(sentence) for sentence in sentences]

    def score(indices: list[int]) -> float:
        joined, total = [word for index in sorted(indices) for word in words[index]], 0.0
        for n, theirs in enumerate(wanted, 1):
            ours = collections.Counter(ngrams(joined, n))
            total += 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)
        return total

    chosen: list[int] = []
    left = [index for index, own in enumerate(words) if any((word,) in wanted[0] for word in own)]
    while left:
        best = max(left, key=lambda index: score([*chosen, index]))
        if score([*chosen, best]) <= score(chosen):
            break
        chosen.append(best)
        left.remove(best)
    return sorted(chosen)


def oracle(text: str, reference: str) -> str:
    sentences = split_sentences(text)
    return " ".join(
        sentences[index] for index in oracle_indices(sentences, reference) or range(len(sentences))[:1]
    )


# Each takes the document, its reference summary and a seed.
BASELINES: dict[str, Callable[[str, str, int], str]] = {
    "lead1": lambda text, reference, seed: lead(text, 1),
    "lead3": lambda text, reference, seed: lead(text, 3),
    "random3": lambda text, reference, seed: random_sentences(text, 3, seed),
    "oracle": lambda text, reference, seed: oracle(text, reference),
}
