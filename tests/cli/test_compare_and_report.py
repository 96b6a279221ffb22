import csv
import html.parser
import json

import pytest

import tiny

HOSTILE = '</div><script>alert("x")</script><img src=x onerror=alert(1)> {{ 7 * 7 }} &amp; в Тмутаракани 777'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.marked = [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
        if self.tags and self.tags[-1][0] == "mark":
            self.marked.append((self.tags[-1][1]["class"], data))


@pytest.fixture
def rows(briefs):
    return tiny.read_lines(briefs / "test.jsonl")


def test_several_systems_score_as_each_does_alone_and_the_first_is_compared(cli, table, briefs, rows):
    perfect = table([{"prediction": row["summary"]} for row in rows])
    arguments = ["evaluate", "--data", briefs, "--json"]
    found = json.loads(
        cli(*arguments, "--baseline", "lead1", "--predictions", perfect, "--baseline", "oracle").out
    )
    alone = json.loads(cli(*arguments, "--baseline", "oracle").out)
    assert [one.pop("name") for one in found["systems"]] == ["lead1", str(perfect), "oracle"]
    assert found["systems"][2].items() <= alone.items()
    assert found["rouge1"] == found["systems"][0]["rouge1"] < alone["rouge1"]
    against = found["comparisons"][0]["rouge1"]
    assert against["difference"] == pytest.approx(found["rouge1"] - 100) and against["p_value"] < 0.01
    assert "worse" in cli(*arguments[:-1], "--baseline", "lead1", "--predictions", perfect).out


def test_predictions_from_a_spreadsheet_line_up_or_are_refused(cli, tmp_path, briefs, rows):
    def evaluate(lines, status=0):
        with (tmp_path / "p.csv").open("w", encoding="cp1251", newline="") as file:
            csv.writer(file, delimiter=";").writerows(lines)
        return cli("evaluate", "--predictions", tmp_path / "p.csv", "--data", briefs, "--json", status=status)

    summaries = [row["summary"] for row in rows]
    assert json.loads(evaluate([["Prediction"], [], *zip(summaries[1:])]).out)["rouge1"] == 87.5
    assert (
        json.loads(
            evaluate([["summary", "prediction"], ["", ""], *zip(summaries, summaries, strict=True)]).out
        )["rouge1"]
        == 100
    )
    shuffled = [["summary", "prediction"], *zip(summaries[::-1], summaries, strict=True)]
    assert "line 2: its 'summary' is not that of the same example" in evaluate(shuffled, 2).err
    assert "7 predictions for 8" in evaluate([["prediction"], *zip(summaries[1:])], 2).err


def test_the_report_stands_alone_and_keeps_users_text_as_text(cli, table, tmp_path, trained_run, rows):
    rows[0]["text"] += HOSTILE[:40]
    predictions = table(
        [{"prediction": text} for text in [HOSTILE, *(row["text"] for row in rows[1:])]], "<b>.jsonl"
    )
    arguments = ["--model", trained_run, "--predictions", predictions, "--data", table(rows), "--json"]
    scores = json.loads(cli("evaluate", *arguments, "--report", tmp_path / "new" / "report.html").out)
    page = Page(tmp_path / "new" / "report.html")
    tags = [tag for tag, _ in page.tags]
    assert HOSTILE in page.text and "<b>.jsonl" in page.text
    assert tags.count("script") == 1 and "img" not in tags
    assert not any(
        name in ("src", "href") or name.startswith("on") for _, names in page.tags for name in names
    )
    assert "{:.1f} to {:.1f}".format(*scores["intervals"]["rouge2"]) in page.text
    assert all(name in page.text for name in ("lead1", "lead3", "random3", "oracle"))
    assert {("unsupported", "Тмутаракани 777"), ("copied", rows[1]["text"][:-1])} <= set(page.marked)
    assert scores["systems"][1]["unsupported"] == [
        {"row": 0, "numbers": ["1", "7", "7", "777"], "names": ["Тмутаракани"]}
    ]
    curve = next(names["points"] for tag, names in page.tags if tag == "polyline")
    assert len(curve.split()) == sum(
        "loss" in line for line in tiny.read_lines(trained_run / "metrics.jsonl")
    )


def test_a_report_never_replaces_a_file_that_is_not_a_page(cli, table, rows):
    data = table(rows)
    assert (
        "like report.html"
        in cli("evaluate", "--baseline", "lead1", "--data", data, "--report", data, status=2).err
    )
    assert tiny.read_lines(data) == rows


def test_a_sheet_and_a_folder_of_texts_are_summarized_row_by_row(cli, table, tmp_path, trained_run, rows):
    def summarize(path):
        return [json.loads(line) for line in cli("summarize", "--model", trained_run, path).out.splitlines()]

    expected = [row["prediction"] for row in summarize(table(rows))]
    (tmp_path / "texts").mkdir()
    for number, row in enumerate(rows):
        (tmp_path / "texts" / f"{number}.txt").write_bytes(row["text"].encode("utf-16"))
    assert [(row["file"][-5:], row["prediction"]) for row in summarize(tmp_path / "texts")] == [
        (f"{number}.txt", prediction) for number, prediction in enumerate(expected)
    ]
    lines = ["№;Text", "0;", ";", *(f"1;{row['text']}" for row in rows)]
    (tmp_path / "a.csv").write_bytes("\r\n".join(lines).encode("cp1251"))
    blank, *others = summarize(tmp_path / "a.csv")
    assert (
        blank == {"№": "0", "Text": "", "prediction": ""}
        and [row["prediction"] for row in others] == expected
    )
