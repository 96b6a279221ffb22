"""The costly work on a document that pretraining needs: where its sentences end, and its words' stems."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from t5x_ru.text.sentences import sentence_ends
from t5x_ru.text.stems import stems_of


def analyse(
    text: str, token_starts: Sequence[int]
) -> tuple[Int[np.ndarray, "sentences 2"], Int[np.ndarray, "words"]]:
    """Returns each sentence's count of tokens and of words; and for each word, a number that stands for
    its stem.

    `token_starts` are the tokens' places in `text`. White space belongs to the sentence after it.
    """
    ends = sentence_ends(text)
    # Keyed by token, as a sentence that ends inside a token is joined to the next.
    bounds = {bisect.bisect_left(token_starts, end): end for end in ends[:-1]} | {
        0: 0,
        len(token_starts): len(text),
    }
    sentences, stems = [], list[str]()
    for (first, start), (last, stop) in itertools.pairwise(sorted(bounds.items())):
        stems += (own := stems_of(text[start:stop]))
        sentences.append((last - first, len(own)))
    numbers = dict(zip(dict.fromkeys(stems), itertools.count()))
    # Wrapping round confuses two stems only in a book, and hardly ever within one passage of it.
    numbered = np.fromiter(map(numbers.__getitem__, stems), int, len(stems)).astype(np.uint16)
    return np.array(sentences, int).reshape(-1, 2), numbered
