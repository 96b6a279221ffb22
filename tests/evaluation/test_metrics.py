import random

import pytest
import razdel
from rouge import Rouge
from rouge_score import rouge_scorer

from t5x_ru.evaluation.baselines import BASELINES
from t5x_ru.evaluation.gazeta import gazeta_scores
from t5x_ru.evaluation.metrics import all_scores, rouge

from real import rows_of


def assert_equals_the_rouge_package(predictions, references):
    spaced = [
        [" ".join(t.text for t in razdel.tokenize(text)).lower() for text in texts]
        for texts in (predictions, references)
    ]
    expected, found = Rouge().get_scores(*spaced, avg=True), gazeta_scores(predictions, references)
    for kind in "12L":
        assert found[f"gazeta_rouge{kind}"] == pytest.approx(
            100 * expected[f"rouge-{kind.lower()}"]["f"], abs=1e-5
        )


@pytest.mark.parametrize(
    ("data", "target", "baseline", "published"),
    [
        ("news", "title", "lead1", [29.29, 13.88, 22.10]),
        ("news", "title", "lead3", [18.52, 7.11, 10.71]),
        ("manuals", "summary", "lead1", [34.88, 21.17, 29.78]),
        ("manuals", "summary", "lead3", [28.83, 14.95, 21.29]),
    ],
)
def test_gazeta_rouge_of_real_text_equals_the_rouge_package(data, target, baseline, published):
    rows = rows_of(f"{data}/test.jsonl.gz")
    predictions, references = (
        [BASELINES[baseline](row["text"]) for row in rows],
        [row[target] for row in rows],
    )
    assert_equals_the_rouge_package(predictions, references)
    scores = gazeta_scores(predictions, references)
    assert [round(scores[f"gazeta_rouge{kind}"], 2) for kind in "12L"] == published


def test_gazeta_rouge_of_random_text_equals_the_rouge_package():
    generator = random.Random(0)
    words = ["кот", "Кот", "и", "пёс", "спят", ".", ",", "...", "3.5"]
    for _ in range(200):
        prediction, reference = (
            "и " + " ".join(generator.choices(words, k=generator.randrange(12))) for _ in "ab"
        )
        assert_equals_the_rouge_package([prediction], [reference])


def test_identical_russian_texts_score_100():
    texts = ["Мэрия Твери открыла новый мост. Он стоил 5 млрд.", "Учёные нашли в тайге старое дерево"]
    scores = all_scores(texts, texts)
    assert scores.pop("examples") == 2
    assert len(scores) == 11 and set(scores.values()) == {100}


def test_cyrillic_scores_as_its_latin_spelling_does_in_rouge_score():
    generator, latin = random.Random(1), str.maketrans("КкотимсаД", "KkotimsaD")
    words = ["кот", "Кот", "и", "мост", "ток", "Дом,", "сам", "12"]
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"])
    for _ in range(50):
        target, prediction = (" ".join(generator.choices(words, k=8)) for _ in "ab")
        found = rouge([target], [prediction])
        for name, score in scorer.score(target.translate(latin), prediction.translate(latin)).items():
            assert found[name] == pytest.approx(100 * score.fmeasure)


def test_an_empty_prediction_scores_0_and_is_reported(caplog):
    scores = all_scores(["Открыт новый мост", "Найдено старое дерево"], ["Открыт новый мост", ""])
    assert scores["rouge1"] == scores["gazeta_rouge1"] == 50
    assert "1 of 2 predictions are empty" in caplog.text
