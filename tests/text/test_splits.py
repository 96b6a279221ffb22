import pytest

from t5x_ru.errors import UserError
from t5x_ru.text.holdout import write_splits
from t5x_ru.text.rows import Layout
from t5x_ru.text.splits import choose_split, find_splits

import tiny


def folder_of(path, *names):
    for name in names:
        (path / name).touch()
    return str(path)


def test_file_names_say_the_split(tmp_path):
    names = (
        "gazeta_train.jsonl",
        "Train-2.jsonl.gz",
        "gazeta_val.jsonl",
        "TEST.json",
        "latest.jsonl",
        "README.md",
    )
    found = {
        split: [path.name for path in paths]
        for split, paths in find_splits(folder_of(tmp_path, *names)).items()
    }
    assert found == {"train": [names[1], names[0]], "validation": [names[2]], "test": [names[3]]}


def test_formats_mix_in_a_folder_and_json_comes_first_within_a_split(tmp_path):
    found = find_splits(folder_of(tmp_path, "train.jsonl", "train.csv", "test.csv", "~$test.csv"))
    assert found == {"train": [tmp_path / "train.jsonl"], "test": [tmp_path / "test.csv"]}


def test_files_that_are_not_read_are_named(tmp_path, caplog):
    find_splits(folder_of(tmp_path, "train.csv", "test.xlsx", "README.md"))
    assert "test.xlsx" in caplog.text and "README" not in caplog.text


def test_a_lone_file_is_taken_whole_whatever_its_name(tmp_path):
    folder_of(tmp_path, "test.jsonl")
    assert find_splits(str(tmp_path / "test.jsonl")) == {"train": [tmp_path / "test.jsonl"]}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train_test.jsonl"], "says both"),
        (["train.jsonl", "train.jsonl.gz"], "count twice"),
        (["train.csv", "train.parquet"], "count twice"),
        ([], "holds no"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, cause):
    with pytest.raises(UserError, match=cause):
        find_splits(folder_of(tmp_path, *names))


def test_evaluation_never_falls_back_on_the_train_split():
    assert choose_split(None, ["train", "validation"], "data") == "validation"
    assert choose_split("Val", ["train", "validation", "test"], "data") == "validation"
    with pytest.raises(UserError, match="no test or validation split"):
        choose_split(None, ["train"], "data")


def test_held_out_rows_lose_nothing_and_share_no_document(table, tmp_path):
    rows = [{"text": f"текст {index % 80}", "summary": "кратко", "id": index} for index in range(100)]
    write_splits(str(table(rows)), Layout(), tmp_path / "out", 5)
    splits = [tiny.read_lines(tmp_path / "out" / f"{name}.jsonl") for name in ("train", "validation", "test")]
    assert sorted((row for split in splits for row in split), key=lambda row: row["id"]) == rows
    assert [len({row["text"] for row in split}) for split in splits] == [70, 5, 5]


@pytest.mark.parametrize(
    ("stray", "cause"), [("dog-training.txt", "says the split train"), ("index.jsonl", "holds both")]
)
def test_one_stray_file_does_not_displace_a_folder_of_books(tmp_path, stray, cause):
    for name in "a.txt", "b.txt", stray:
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=cause):
        find_splits(str(tmp_path))
