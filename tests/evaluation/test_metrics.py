import random

import pytest
import razdel
import sacrebleu
from nltk.translate.bleu_score import corpus_bleu
from nltk.translate.chrf_score import corpus_chrf
from rouge import Rouge
from rouge_score import rouge_scorer

from t5x_ru.evaluation.baselines import BASELINES
from t5x_ru.evaluation.comparison import Examples, System, figures
from t5x_ru.evaluation.gazeta import gazeta_statistics, prepare
from t5x_ru.evaluation.metrics import rouge, sufficient_statistics
from t5x_ru.text.sentences import sentence_ends, split_sentences
from t5x_ru.text.words import words_of

from real import rows_of


def gazeta_scores(predictions, references):
    return {name: tally.score for name, tally in gazeta_statistics(predictions, [*zip(references)]).items()}


def all_scores(references, predictions):
    return {name: tally.score for name, tally in sufficient_statistics(references, predictions).items()}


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
        [BASELINES[baseline](row["text"], "", 0) for row in rows],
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
    assert len(scores) == 14 and set(scores.values()) == {100}


def test_cyrillic_scores_as_its_latin_spelling_does_in_rouge_score():
    generator, latin = random.Random(1), str.maketrans("КкотимсаД", "KkotimsaD")
    words = ["кот", "Кот", "и", "мост", "ток", "Дом,", "сам", "12"]
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"])
    for _ in range(50):
        target, prediction = (" ".join(generator.choices(words, k=8)) for _ in "ab")
        found = rouge([target], [prediction])
        for name, score in scorer.score(target.translate(latin), prediction.translate(latin)).items():
            assert found[name] == pytest.approx(100 * score.fmeasure)


def test_random_sentences_and_references_score_as_in_rouge_score_and_sacrebleu():
    generator, scorer = (
        random.Random(2),
        rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"]),
    )

    def text():
        words = (generator.choices(["a", "b", "ab", "c"], k=generator.randrange(9)) for _ in range(3))
        return "\n".join(map(" ".join, words))[: generator.choice([3, 99])]

    for _ in range(30):
        references, predictions = [[text(), text()] for _ in range(5)], [text() for _ in range(5)]
        best = [scorer.score_multi(*pair) for pair in zip(references, predictions, strict=True)]
        expected = {name: 20 * sum(one[name].fmeasure for one in best) for name in best[0]}
        expected["chrf"] = sacrebleu.corpus_chrf(predictions, [*zip(*references, strict=True)]).score
        found = all_scores(references, predictions)
        assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_many_rows_are_scored_in_another_process_to_the_same_figures(monkeypatch):
    rows = rows_of("news/test.jsonl.gz", 20)

    def found():
        examples = Examples(range(20), [row["text"] for row in rows], [[row["title"]] for row in rows])
        return figures([examples.baseline(name, 0) for name in ("lead1", "lead3")])

    expected = found()
    monkeypatch.setattr("t5x_ru.evaluation.comparison._LEAST_SHARED_ROWS", 20)
    assert found() == expected


def test_an_empty_prediction_scores_0_and_is_reported(caplog):
    examples = Examples([0, 1], ["", ""], [["Открыт новый мост"], ["Найдено старое дерево"]])
    scores = System("mine", examples, ["Открыт новый мост", ""]).figures()
    assert scores["rouge1"] == scores["gazeta_rouge1"] == 50
    assert "1 of 2 predictions are empty" in caplog.text


def test_bleu_and_chrf_from_counts_equal_those_of_sacrebleu_and_nltk():
    rows = rows_of("manuals/test.jsonl.gz", 40)
    references = [row["summary"] for row in rows]
    predictions = ["", "Да", *(row["text"][:100] for row in rows[2:])]
    found, (ours, theirs) = (
        all_scores(references, predictions),
        ([*map(prepare, one)] for one in (predictions, references)),
    )
    assert [found[name] for name in ("bleu", "chrf", "gazeta_bleu", "gazeta_chrf")] == pytest.approx(
        [
            sacrebleu.corpus_bleu(predictions, [references]).score,
            sacrebleu.corpus_chrf(predictions, [references]).score,
            100 * corpus_bleu([[one.split()] for one in theirs], [one.split() for one in ours]),
            100 * corpus_chrf(theirs, ours, beta=1.0),
        ]
    )


def test_stemmed_rouge_forgives_inflection():
    scores = all_scores(["Учёные открыли новые мосты"], ["Ученый открыл новый мост"])
    assert (scores["rouge1"], scores["rouge1_stemmed"], scores["rouge2_stemmed"]) == (0, 100, 100)


def test_several_references_count_as_in_each_reference_package():
    rows = rows_of("scitldr/test.jsonl.gz", 30)
    references = [[" ".join(one.split()) for one in row["target"] if one.isascii()] or ["x"] for row in rows]
    predictions = [row["source"][0].encode("ascii", "ignore").decode() for row in rows]
    assert len(set(map(len, references))) > 1
    found, scorer = (
        all_scores(references, predictions),
        rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"]),
    )
    best = [scorer.score_multi(*pair) for pair in zip(references, predictions, strict=True)]
    expected = {name: 100 * sum(one[name].fmeasure for one in best) / 30 for name in best[0]}
    columns = [
        [own[n] if n < len(own) else None for own in references] for n in range(max(map(len, references)))
    ]
    expected["bleu"] = sacrebleu.corpus_bleu(predictions, columns).score
    expected["chrf"] = sacrebleu.corpus_chrf(predictions, columns).score
    ours, theirs = [*map(prepare, predictions)], [[*map(prepare, own)] for own in references]
    expected["gazeta_bleu"] = 100 * corpus_bleu(
        [[*map(str.split, own)] for own in theirs], [*map(str.split, ours)]
    )
    each = [
        max(Rouge().get_scores(p, r)[0]["rouge-2"]["f"] for r in own)
        for p, own in zip(ours, theirs, strict=True)
    ]
    expected["gazeta_rouge2"] = 100 * sum(each) / 30
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_oracle_takes_the_reference_that_it_can_come_nearest_to():
    text = "Мост открыт. Идёт снег. Все рады."
    assert BASELINES["oracle"](text, ["Мост через реку сломан", "Идёт снег"], 0) == "Идёт снег."


@pytest.mark.parametrize("mark", "\xad\u200b\u200d\u2060\ufeff\u200e\ufe0f\u0301\u0300")
def test_a_mark_inside_a_word_changes_no_score(mark):
    reference, prediction = (
        "Мэрия Твери открыла новый мост через реку.",
        "В Твери открыла новый мост через лес.",
    )
    marked = prediction.replace("Тве", "Тве" + mark).replace("мо", "мо" + mark)
    plain = all_scores([reference], [prediction])
    assert all_scores([reference], [marked]) == plain
    assert all_scores([marked], [reference]) == all_scores([prediction], [reference])
    figures = System("mine", Examples([0], [reference], [[reference]]), [marked]).figures()
    assert figures == System("mine", Examples([0], [reference], [[reference]]), [prediction]).figures()


def test_letters_with_marks_of_their_own_stay_whole():
    assert words_of("Йод и\u0306од е\u0308ж café हिन्दी") == ["йод", "йод", "ёж", "café", "हिन्दी"]


def test_lower_cased_text_has_the_sentences_of_its_original():
    sentences = ["Мост в г. Твери стоил 5 млн. рублей.", "«Когда откроют?» — спросил А. С. Иванов.", "Ждём!"]
    assert split_sentences(" ".join(sentences).lower()) == [one.lower() for one in sentences]
    assert BASELINES["lead1"](" ".join(sentences).lower(), [], 0) == sentences[0].lower()
    assert len(split_sentences("президент посетил США. он выступил там. потом уехал.")) == 3
    ends = [
        (set(sentence_ends(row["text"])), set(sentence_ends(row["text"].lower())))
        for row in rows_of("news/validation.jsonl.gz", 60)
    ]
    assert sum(len(cased ^ lower) for cased, lower in ends) < 0.02 * sum(len(cased) for cased, _ in ends)
