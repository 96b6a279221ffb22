"""The longest common subsequences behind ROUGE-L, a row of the table at a time (Hyyrö, 2004)."""

from collections.abc import Callable, Sequence


def subsequence_lengths(first: Sequence[str], second: Sequence[str]) -> Callable[[int, int], int]:
    """Returns a function of i and j: the length of the longest subsequence in first[:i] and second[:j]."""
    places: dict[str, int] = {}
    for place, word in enumerate(second):
        places[word] = places.get(word, 0) | 1 << place
    # A row has a 0 bit at each column where the length rises.
    rows = [whole := (1 << len(second)) - 1]
    for word in first:
        matches = rows[-1] & places.get(word, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & whole)
    return lambda i, j: j - (rows[i] & (1 << j) - 1).bit_count()


def common_subsequence(
    reference: Sequence[str], prediction: Sequence[str], prefers_earlier: bool = False
) -> list[int]:
    """Returns a longest one, as places in the reference.

    Which of several is taken affects a score. At a tie, the package `rouge` steps back in the prediction.
    rouge-score steps back in the reference, and so `prefers_earlier` words of that.
    """
    longest, places, i, j = subsequence_lengths(reference, prediction), [], len(reference), len(prediction)
    while i and j:
        if reference[i - 1] == prediction[j - 1]:
            places.append(i - 1)
            i, j = i - 1, j - 1
        elif longest(i - 1, j) + prefers_earlier > longest(i, j - 1):
            i -= 1
        else:
            j -= 1
    return places
