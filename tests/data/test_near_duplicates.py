import itertools
import json
import os
import random
import signal
import subprocess
import sys

import pytest
import razdel

from t5x_ru.data import corpus_index, deduplication
from t5x_ru.data.deduplication import CleaningOptions, Deduplication
from t5x_ru.data.sources import RowFile
from t5x_ru.data.workers import LocalWorkers
from t5x_ru.io.readers.rows import Row, TableLayout

import tiny
from real import rows_of

WORDS = [f"слово{number}" for number in range(3000)]


@pytest.fixture
def find_near_duplicates(tmp_path, monkeypatch):
    """The texts lie in two files, each of several segments."""
    monkeypatch.setattr(corpus_index, "_SEGMENT_ROWS", 25)

    def find(texts, threshold):
        rows = [Row({"text": text}, "") for text in texts]
        files = [RowFile("train", part.__iter__) for part in (rows[:40], rows[40:])]
        return Deduplication(
            files, TableLayout(), CleaningOptions(threshold=threshold), tmp_path, LocalWorkers()
        ).pairs

    return find


def article(seed, length=80):
    return " ".join(random.Random(seed).choices(WORDS, k=length))


def jaccard(first, second):
    ours, theirs = (
        {*zip(words, words[1:], words[2:], strict=False)} for words in (first.split(), second.split())
    )
    return len(ours & theirs) / len(ours | theirs)


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.8, 1])
def test_the_pairs_are_those_of_brute_force(find_near_duplicates, threshold):
    texts = [
        " ".join(article(family).split()[cut:]) + " " + article(f"{family} {cut}", cut // 2)
        for family in range(12)
        for cut in (0, 0, 4, 15, 30, 60)
    ]
    every = {
        pair: jaccard(*(texts[n] for n in pair)) for pair in itertools.combinations(range(len(texts)), 2)
    }
    expected = {pair: value for pair, value in every.items() if value >= threshold}
    found = find_near_duplicates(texts, threshold)
    assert {pair[:2]: pair.similarity for pair in found} == pytest.approx(expected)
    assert [pair.similarity for pair in found] == sorted(expected.values(), reverse=True)


def test_a_large_family_makes_few_pairs_and_blank_texts_none(find_near_duplicates):
    found = find_near_duplicates(["", " ", *["Ёж, «да»!"] * 500, "еж да", "?!"], 0.5)
    assert {pair.second for pair in found if pair.first == 2} == set(range(3, 503))
    assert len(found) <= 16 * 501 and min(pair.first for pair in found) == 2


def test_edited_copies_planted_in_real_news_are_found(find_near_duplicates):
    texts, generator = [row["text"] for row in rows_of("news/train.jsonl.gz", 1000)], random.Random(0)
    sentences = [[one.text for one in razdel.sentenize(text)] for text in texts[:400]]

    def edited(index):
        own = list(sentences[index])
        if index % 3 != 0:
            own.pop(generator.randrange(len(own)))
        if index % 3 != 1:
            own.insert(generator.randrange(len(own) + 1), generator.choice(sentences[200 + index]))
        text = " ".join(own).translate(str.maketrans('"«»ё', '«""е'))
        return text.upper() if index % 2 else text

    found = {pair[:2] for pair in find_near_duplicates([*texts, *map(edited, range(200))], 0.5)}
    assert len(found & {(index, 1000 + index) for index in range(200)}) >= 0.95 * 200
    related = {(first, second) for first, second in found if second < 1000}
    for first, second in found - related:
        original = second - 1000
        assert first % 1000 == original or tuple(sorted([first % 1000, original])) in related


def test_cleaned_copies_lose_the_twins_of_training_and_nothing_else(cli, table, tmp_path):
    texts = [article(0), article(1) + " и ещё", article(2), article(0).upper(), article(3), article(3), ""]
    train = [{"id": n, "text": text, "summary": "" if n == 4 else "итог"} for n, text in enumerate(texts)]
    test = [{"text": text, "summary": "итог"} for text in (article(9), article(1), article(9))]
    table(train, "data/train.jsonl"), table(test, "data/test.jsonl")
    before, arguments = tiny.contents(tmp_path / "data"), ["data", "dedup", "--data", tmp_path / "data"]
    found = json.loads(cli(*arguments, "--json", "--out", tmp_path / "clean").out)
    assert {
        tuple((pair[side]["split"], pair[side]["row"]) for side in "ab"): pair["similarity"]
        for pair in found["pairs"]
    } == {
        (("train", 0), ("train", 3)): 1,
        (("train", 4), ("train", 5)): 1,
        (("test", 0), ("test", 2)): 1,
        (("train", 1), ("test", 1)): 78 / 80,
    }
    assert found["splits"]["test"].items() >= {"rows": 3, "with_twin_in": {"train": 1, "test": 2}}.items()
    assert tiny.read_lines(tmp_path / "clean/train.jsonl") == [train[n] for n in (0, 2, 5, 6)]
    assert tiny.read_lines(tmp_path / "clean/test.jsonl") == test
    assert "already exists" in cli(*arguments, "--out", tmp_path / "data", status=2).err
    assert tiny.contents(tmp_path / "data") == before


def test_one_of_a_large_family_stays_and_it_has_a_summary(cli, table, tmp_path):
    rows = [{"id": number, "text": article(0), "summary": "итог" * (number >= 20)} for number in range(60)]
    cli("data", "dedup", "--data", table(rows), "--out", tmp_path / "clean")
    assert tiny.read_lines(tmp_path / "clean/train.jsonl") == [rows[20]]


def test_the_listing_names_places_and_obeys_no_control_character(cli, table):
    printed = cli("data", "dedup", "--data", table([{"text": "\x1b[2J один и тот же текст"}] * 2)).out
    assert "rows.jsonl, line 2" in printed and "\\x1b[2J" in printed and "\x1b" not in printed


def test_the_folder_is_written_though_the_reader_of_the_list_has_gone(table, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    rows = table([{"text": "один и тот же текст", "summary": "он"}] * 2)
    command = [
        sys.executable,
        "-u",
        "-m",
        "t5x_ru",
        "data",
        "dedup",
        "--data",
        rows,
        "--out",
        tmp_path / "out",
    ]
    assert subprocess.run(command, stdout=writer).returncode == 128 + signal.SIGPIPE
    assert len(tiny.read_lines(tmp_path / "out/train.jsonl")) == 1


def test_boilerplate_leaves_training_texts_but_not_a_document_that_was_only_repeated(
    cli, table, tmp_path, monkeypatch
):
    monkeypatch.setattr(deduplication, "_LINES_AT_ONCE", 5)
    footer, rare = "Подпишитесь на наш канал!", "Фото: агентство"
    texts = [
        f"{article(0)}\n{footer}\n{rare}",
        f" {footer} \n{article(1)}\n{rare}",
        footer,
        *[article(2)] * 4,
    ]
    table([{"Text": text, "id": number} for number, text in enumerate(texts)], "data/train.jsonl")
    table(test := [{"Text": f"{article(9)}\n{footer}\n{rare}"}], "data/test.jsonl")
    printed = cli(
        "data", "dedup", "--data", tmp_path / "data", "--boilerplate", 3, "--out", tmp_path / "clean"
    )
    expected = {0: f"{article(0)}\n{rare}", 1: f"{article(1)}\n{rare}", 3: article(2)}
    assert tiny.read_lines(tmp_path / "clean/train.jsonl") == [
        {"Text": text, "id": number} for number, text in expected.items()
    ]
    assert tiny.read_lines(tmp_path / "clean/test.jsonl") == test and "leaving out 4" in printed.err


def test_short_and_foreign_rows_are_flagged_and_dropped_only_on_request(cli, table, tmp_path):
    russian = [{"text": row["text"], "summary": row["title"]} for row in rows_of("news/test.jsonl.gz", 60)]
    english = {"text": " ".join(rows_of("scitldr/test.jsonl.gz", 1)[0]["source"]), "summary": "Статья"}
    short = {"text": "Мост через реку", "summary": "Открыт новый мост"}
    (
        table([english, *russian, short], "data/train.jsonl"),
        table([short | {"text": "Снег"}], "data/test.jsonl"),
    )
    arguments = ["data", "dedup", "--data", tmp_path / "data"]
    found = json.loads(cli(*arguments, "--json").out)
    assert (found["language"], found["to_remove"]) == ("ru", 0)
    assert {
        flag: [(one["split"], one["row"]) for one in rows] for flag, rows in found["flagged"].items()
    } == {
        "short_text": [("test", 0), ("train", 61)],
        "other_language": [("train", 0)],
    }
    assert "another language than ru: 1" in cli(*arguments, "--drop-flagged", "--out", tmp_path / "clean").out
    assert [tiny.read_lines(tmp_path / f"clean/{split}.jsonl") for split in ("train", "test")] == [
        russian,
        [short | {"text": "Снег"}],
    ]
    assert "another language than en: 60" in cli(*arguments, "--language", "en").out


def test_texts_are_compared_without_their_boilerplate(cli, table, tmp_path):
    table(
        [{"text": f"{article(seed, 40)}\n{article('footer', 200)}"} for seed in range(6)], "data/train.jsonl"
    )
    table([{"text": article(0, 40)}], "data/test.jsonl")
    cli("data", "dedup", "--data", tmp_path / "data", "--boilerplate", 5, "--out", tmp_path / "clean")
    assert tiny.read_lines(tmp_path / "clean/train.jsonl") == [
        {"text": article(seed, 40)} for seed in range(1, 6)
    ]
