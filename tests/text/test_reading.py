import gzip
import io
import json
import unicodedata

import pytest

from t5x_ru.errors import UserError
from t5x_ru.text import files
from t5x_ru.text.reading import read_document, read_pairs
from t5x_ru.text.rows import Layout

PAIRS = [
    ("В Йошкар-Оле открыли новый мост через реку.\nДвижение по нему уже началось.", "Открыт мост № 2"),
    ("Учёные нашли в тайге «самое старое» дерево страны.", "Найдено старейшее дерево"),
]


def lines(source="text", target="summary", escaped=False):
    return "".join(json.dumps({source: a, target: b}, ensure_ascii=escaped) + "\n" for a, b in PAIRS)


SAVED = {
    "utf-8": lines().encode(),
    "byte order mark": lines().encode("utf-8-sig"),
    "utf-16": lines().encode("utf-16"),
    "cp1251": lines().encode("cp1251"),
    "escaped": lines(escaped=True).encode(),
    "windows line ends": lines().replace("\n", "\r\n").replace("\\n", "\\r\\n").encode(),
    "decomposed": unicodedata.normalize("NFD", lines()).encode(),
    "letter case": lines("Text", "SUMMARY ").encode(),
    "empty rows": ('\n{}\n{"text": "", "summary": null}\n' + lines() + "  \n").encode(),
    "no last line end": lines().strip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.JSONL.GZ"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form, name):
    (tmp_path / name).write_bytes(gzip.compress(SAVED[form]) if "GZ" in name else SAVED[form])
    assert list(read_pairs([tmp_path / name], Layout())) == PAIRS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "обрыв', "broken JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"text": "а"}', "no field 'summary'"),
        ('{"text": 5, "summary": "б"}', "must be a string"),
        ('{"Text": "а", "TEXT": "б", "summary": "в"}', "more than one field"),
        ('{"text": "\\ud83d", "summary": "б"}', "surrogate"),
        pytest.param("[" * 100_000, "broken JSON", id="deep"),
    ],
)
def test_a_bad_line_is_named_with_its_file_and_number(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_text(lines() + line + "\n", encoding="utf-8")
    with pytest.raises(UserError, match=f"rows.jsonl, line 3.*{cause}"):
        list(read_pairs([tmp_path / "rows.jsonl"], Layout()))


def test_a_cut_off_gzip_file_is_refused(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(SAVED["utf-8"])[:-20])
    with pytest.raises(UserError, match="not a whole gzip file"):
        list(read_pairs([tmp_path / "rows.jsonl.gz"], Layout()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1251"])
def test_a_stream_is_one_document(encoding):
    assert read_document(io.BytesIO(f"{PAIRS[0][0]}\r\n".encode(encoding))) == PAIRS[0][0] + "\n"


def test_a_document_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_DOCUMENT_CHARACTERS", 100)
    with pytest.raises(UserError, match="limit of 100"):
        read_document(io.BytesIO(b"word\n" * 21))
