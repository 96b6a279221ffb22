"""Shingles and their MinHash signatures (Broder, 1997), which propose the documents to compare."""

import hashlib
import zlib

import numpy as np
from jaxtyping import UInt32, UInt64

from t5x_ru.text.word_cache import cached_by_word
from t5x_ru.text.words import find_words

_RUN = 3  # words in a shingle
_HASHES = 256
_RECALL = 0.99  # of a pair that is just at the threshold
_AT_ONCE = 512  # shingles, so that their hashes stay in the processor's cache
# NumPy keeps a bit generator's raw stream the same across releases.
_FACTORS, _TERMS, _MIXERS = np.random.PCG64(0).random_raw((3, _HASHES)).astype(np.uint32) | 1
_WEIGHTS = np.random.PCG64(1).random_raw(_HASHES) | 1


def shingles(text: str) -> UInt32[np.ndarray, "shingles"]:
    """Returns the distinct hashes of the text's runs of three words, sorted.

    Case, ё, stress marks, punctuation and spacing do not count.
    """
    pieces = text.split()
    joined = b"".join(map(_word_hashes, pieces)) or b"".join(map(_hash, pieces))
    words = np.frombuffer(joined + bytes(max(4 * _RUN - len(joined), 0) if joined else 0), "<u4")
    hashed = np.zeros(max(len(words) - _RUN + 1, 0), np.uint32)
    for offset in range(_RUN):
        hashed = _mixed(hashed + words[offset : offset + len(hashed)])
    hashed.sort()
    return hashed[np.append(True, hashed[1:] != hashed[:-1])[: len(hashed)]]


def band_width(threshold: float) -> int:
    """Returns the most hashes in a band at which enough pairs of this similarity agree in a whole one."""
    return max(n for n in range(1, 17) if n == 1 or (1 - threshold**n) ** (_HASHES // n) <= 1 - _RECALL)


def count_bands(width: int) -> int:
    return 1 + _HASHES // width


def band_keys(hashed: UInt32[np.ndarray, "shingles"], width: int) -> UInt64[np.ndarray, "bands"]:
    """Returns a key of all the shingles, which exact copies share, and one for each band of the signature."""
    signature = np.full(_HASHES, 2**32 - 1, np.uint32)
    for start in range(0, len(hashed), _AT_ONCE):
        hashes = hashed[start : start + _AT_ONCE, None] * _FACTORS
        hashes += _TERMS
        np.minimum(signature, hashes.min(0), out=signature)
    # With 32 bits, unrelated rows would agree too often in a corpus of millions.
    bands = (signature * _WEIGHTS)[: _HASHES // width * width].reshape(-1, width).sum(1)
    return np.append(np.frombuffer(hashlib.blake2b(hashed.tobytes(), digest_size=8).digest(), "<u8"), bands)


def _mixed(values: UInt32[np.ndarray, "count"]) -> UInt32[np.ndarray, "count"]:
    values = (values ^ values >> 16) * _MIXERS[0]
    return (values ^ values >> 15) * _MIXERS[1]


def _hash(word: str) -> bytes:
    return zlib.crc32(word.encode()).to_bytes(4, "little")


@cached_by_word
def _word_hashes(text: str) -> bytes:
    return b"".join(map(_hash, find_words(text.lower().replace("ё", "е"))))
