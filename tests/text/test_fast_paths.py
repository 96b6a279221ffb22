"""Each shortcut through text gives exactly what the library that it spares would give."""

import collections
import random
import re

import pytest
import razdel
import regex
from nltk.stem.snowball import RussianStemmer

from t5x_ru.evaluation.support import Names, _opens_sentence, _plain
from t5x_ru.text import sentences, word_cache
from t5x_ru.text.sampling import sample_texts
from t5x_ru.text.stems import stem
from t5x_ru.text.tokenizers import vocabulary as vocabulary_module
from t5x_ru.text.tokenizers.vocabulary import Vocabulary
from t5x_ru.text.words import WORD, without_marks, words_of

from real import rows_of

PARTS = [*" " * 12, *"\n\t\xa0▁.....!?…;:)(«»\"'—-_§1", "😀", "\u0301", "\xad", "İ", "ß", ":)", "IV", "  "]
PARTS += ["мост", "Мост", "ЁЖ", "т", "д", "г", "им", "тыс", "А", "б", "Open", "and", "12", "строительство"]


def random_texts(count, extra=()):
    generator = random.Random(0)
    return ["".join(generator.choices([*PARTS, *extra], k=generator.randrange(60))) for _ in range(count)]


@pytest.fixture(scope="module")
def news():
    return [row["text"] for row in rows_of("news/validation.jsonl.gz", 100)]


def test_sentencepiece_gives_the_ids_and_places_of_the_tokenizer(vocabulary, news, monkeypatch):
    texts = [*random_texts(1000, ["\0", "<"]), *news, " ".join(news), "", "a</s>b <0x41>", "я" * 3000 + " да"]
    monkeypatch.setattr(vocabulary_module, "_BULK_CHARACTERS", 10**9)
    expected = vocabulary.locate_each(texts)
    monkeypatch.setattr(vocabulary_module, "_BULK_CHARACTERS", 0)
    assert vocabulary._in_bulk(texts[1000:])[1] == texts[-3:]
    assert vocabulary.locate_each(texts) == expected
    assert [*vocabulary.encode_each(texts)] == [ids for ids, _ in expected]


@pytest.mark.parametrize("family", ["mt5", "mbart_50"])
def test_a_tokenizer_that_normalizes_is_left_to_its_own_library(stand_in, family):
    assert Vocabulary.load(stand_in(family))._sentencepiece is None


def test_sentences_end_where_razdel_ends_them(news):
    for text in *random_texts(5000, [". Он", " мост. Он", "! Он", " Им. Он", "=", ";-)"]), *news:
        assert [*sentences._spans(text)] == [(one.start, one.stop) for one in razdel.sentenize(text)]


def test_stems_are_those_of_nltk(news):
    generator, words = random.Random(0), sorted(set(re.findall("[а-я]+", " ".join(news).lower())))
    letters = [*map(chr, range(ord("а"), ord("я") + 1))]
    made_up = [
        "".join(generator.choices(letters, k=3)) + word[-generator.randrange(1, 7) :] for word in words
    ]
    for word in *words, *made_up, "следующая", "объем", "воюет", "йены", "конець":
        assert stem(word) == RussianStemmer().stem(word)


def test_words_between_spaces_add_up_to_those_of_the_text():
    for text in random_texts(2000):
        assert words_of(text) == WORD.findall(without_marks(text).casefold())


def test_capitals_are_counted_as_word_by_word():
    for text in random_texts(1000, ["-" * 11, "«" * 6]):
        expected = {}
        for word in regex.finditer(WORD, text):
            vote = -1 if word[0].islower() else word[0][0].isupper() and not _opens_sentence(word)
            expected[_plain(word[0])] = expected.get(_plain(word[0]), 0) + vote
        assert dict(Names([text])._lead) == expected


def test_the_word_cache_keeps_a_bounded_number_of_short_words(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 3)
    length, words = word_cache.cached_by_word(len), [*"abcde", "x" * 1000]
    assert [*map(length, words)] == [*map(len, words)]
    assert dict(length.__self__) == {"d": 1, "e": 1}


def test_a_sample_is_bounded_even_and_in_order_and_a_small_corpus_stays_whole():
    texts = [f"{number:06}".ljust(30 + number % 2 * 60) for number in range(50_000)]
    numbers = [int(text) for text in sample_texts(texts, 120_000)]
    assert numbers == sorted(numbers) and 119_900 < sum(len(texts[number]) for number in numbers) <= 120_000
    # Each tenth of the corpus, and its long and short texts, get their share within four deviations.
    counts = collections.Counter((number // 5000, number % 2) for number in numbers)
    assert len(counts) == 20 and all(60 < count < 140 for count in counts.values())
    assert sample_texts(texts[:100], 120_000) == texts[:100]
