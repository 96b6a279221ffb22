"""What summaries are like, whatever their scores: their length, their repetition and their new wording."""

from collections.abc import Iterable, Sequence

from t5x_ru.text.words import ngrams, ngrams_among, words_of

_SIZES = {"words": 1, "bigrams": 2, "trigrams": 3}


def new_ngram_shares(documents: Iterable[Sequence[str]], summaries: Sequence[str]) -> dict[str, float]:
    """Returns the percentage of the summaries' n-grams that their own documents' `compared_words` lack."""
    new, total = dict.fromkeys(_SIZES, 0), dict.fromkeys(_SIZES, 0)
    for source, own in zip(documents, map(compared_words, summaries), strict=True):
        for name, n in _SIZES.items():
            total[name] += len(written := ngrams(own, n))
            found = ngrams_among(written, source, n)
            new[name] += sum(ngram not in found for ngram in written)
    return {name: percentage(new[name], total[name]) for name in _SIZES}


def summary_statistics(documents: Iterable[Sequence[str]], summaries: Sequence[str]) -> dict[str, float]:
    words = [compared_words(summary) for summary in summaries]
    trigrams = [ngrams(own, 3) for own in words]
    repeats = sum(len(own) - len(set(own)) for own in trigrams)
    return {
        "length_words": sum(map(len, words)) / len(words),
        "repeated_trigrams": percentage(repeats, sum(map(len, trigrams))),
        **{f"new_{name}": share for name, share in new_ngram_shares(documents, summaries).items()},
    }


def percentage(part: int, whole: int) -> float:
    return 100 * part / whole if whole else 0.0


def compared_words(text: str) -> list[str]:
    return words_of(text.replace("ё", "е").replace("Ё", "Е"))
