"""Baselines, and what is said of summaries beside their scores."""

import collections
import random

import pytest

from t5x_ru.evaluation.baselines import random_sentences
from t5x_ru.evaluation.metrics import rouge
from t5x_ru.evaluation.summary_statistics import compared_words, summary_statistics
from t5x_ru.evaluation.support import DocumentWords, Names
from t5x_ru.text.oracle import oracle_indices


def test_the_oracle_is_a_greedy_search_by_rouge_score():
    generator, words = random.Random(0), "кот пёс мост дом река лес снег".split()
    for _ in range(20):
        reference, *sentences = (
            " ".join(generator.choices(words, k=generator.randrange(2, 9))) for _ in range(6)
        )

        def score(indices, sentences=sentences, reference=reference):
            scores = rouge([reference], [" ".join(sentences[index] for index in sorted(indices))])
            return round(scores["rouge1"] + scores["rouge2"], 6)

        chosen = []
        while score(best := max(([*{*chosen, index}] for index in range(5)), key=score)) > score(chosen):
            chosen = best
        assert score(oracle_indices(sentences, reference)) == score(chosen)


def test_random_sentences_keep_their_order_and_are_drawn_evenly():
    sentences = [f"Фраза {number}." for number in range(5)]
    drawn = [random_sentences(" ".join(sentences), 3, seed) for seed in range(500)]
    counts = collections.Counter(drawn)
    assert len(counts) == 10 and min(counts.values()) > 25
    assert drawn[7] == random_sentences(" ".join(sentences), 3, 7)
    assert random_sentences("Одна фраза.", 3, 0) == "Одна фраза."


def test_length_repetition_and_new_wording_are_as_counted_in_a_small_case():
    found = summary_statistics(
        map(compared_words, ["Ёж шёл по лесу домой.", "Снег."]), ["Еж шел по полю, ёж шёл по", ""]
    )
    assert found == pytest.approx(
        {
            "length_words": 3.5,
            "repeated_trigrams": 20,
            "new_words": 100 / 7,
            "new_bigrams": 100 / 3,
            "new_trigrams": 60,
        }
    )


@pytest.mark.parametrize(
    ("summary", "lacking"),
    [
        ("Мост в Казань открыл Иванов за 1500000 рублей", []),
        ("Мост длиной 2.5 км строили 5 лет, до 2020 года", []),
        ("Мост длиной 25 км и шириной 2 м открыл Петров из МЧС", ["25", "2", "Петров", "МЧС"]),
        ("Мост стоил 500 рублей", ["500"]),
        ("Сидоров доволен. Строители ушли в Тверь", ["Сидоров", "Тверь"]),
    ],
)
def test_numbers_and_names_are_matched_however_they_are_spelt_or_inflected(summary, lacking):
    text = (
        "В Казани 12.05.2020 открыли мост Иванова длиной 2,5 км. Он стоил 1 500 000 рублей и пяти лет работы."
    )
    tokens = DocumentWords(text).judge(summary, Names([text, "Это сказал Сидоров, и строители ушли."]))
    assert [
        summary[one.start : one.stop] for one in tokens if one.kind != "word" and not one.supported
    ] == lacking
