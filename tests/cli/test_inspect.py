import json
import re

import numpy as np
import pytest

import tiny


def figures(cli, *arguments):
    return json.loads(cli("data", "inspect", *arguments, "--json").out)


def test_the_figures_are_those_worked_out_from_the_texts(cli, briefs, token_cache, vocabulary):
    arguments = [
        "--data",
        token_cache,
        "--gin.TASK_FEATURE_LENGTHS={'inputs': 60, 'targets': 40}",
        "--gin.PACK=False",
    ]
    found, rows = figures(cli, *arguments), tiny.read_lines(briefs / "train.jsonl")
    (part,) = found["parts"]
    sizes = np.array([len(vocabulary.encode(row["text"])) + 1 for row in rows])
    assert 0 < part["truncated"]["inputs"] == pytest.approx(100 * np.mean(sizes > 60))
    assert found["padded"]["inputs"] == pytest.approx(100 - 100 * np.minimum(sizes, 60).mean() / 60)
    bins = part["histograms"]["inputs"]["bins"]
    assert [one["count"] for one in bins] == [
        np.sum((one["from"] <= sizes) & (sizes <= one["to"])) for one in bins
    ]
    assert sum(one["count"] for one in bins) == part["documents"] == 400

    words = [
        [re.findall(r"\w+", row[key].lower().replace("ё", "е")) for key in ("text", "summary")]
        for row in rows
    ]
    new = [word not in text for text, summary in words for word in summary]
    assert part["new_ngrams"]["words"] == pytest.approx(100 * np.mean(new))
    first = part["examples"][0]
    assert first["inputs"] == vocabulary.decode(vocabulary.encode(rows[0]["text"])[:59]) + "⟦</s>⟧"
    assert first["tokens_cut"]["inputs"] == max(sizes[0] - 60, 0)
    assert f"{part['truncated']['inputs']:.1f}% of inputs" in cli("data", "inspect", *arguments).out


def test_an_objectives_masks_are_marked_and_their_spans_restore_the_text(cli, briefs, token_cache):
    lengths = "--gin.TASK_FEATURE_LENGTHS={'inputs': 40}"
    found = figures(cli, "--data", token_cache, "--gin_file", "objectives/span_corruption.gin", lengths)
    example = found["parts"][0]["examples"][0]
    kept, spans = (
        re.split(r"⟦<extra_id_\d+>⟧", example[side].replace("⟦</s>⟧", "")) for side in ("inputs", "targets")
    )
    restored = "".join(part + span for part, span in zip(kept, [*spans[1:], ""], strict=False))
    assert len(kept) > 1 and restored[:60] == tiny.read_lines(briefs / "train.jsonl")[0]["text"][:60]


def test_an_existing_run_is_inspected_with_its_prefix_and_left_as_it_was(cli, trained_run):
    before = tiny.contents(trained_run)
    assert figures(cli, "--out", trained_run)["parts"][0]["examples"][0]["inputs"].startswith("кратко: ")
    assert tiny.contents(trained_run) == before


def test_unknown_tokens_and_blank_rows_show(cli, table):
    data = table(
        [{"text": "The bridge, ещё мост", "summary": "A bridge"}, {"text": "", "summary": "Nothing"}]
    )
    (part,) = figures(cli, "--data", data, "--init", "google-t5/t5-small")["parts"]
    (example,) = part["examples"]
    assert part["unknown"]["inputs"] == pytest.approx(
        100 * example["inputs"].count("⟦<unk>⟧") / example["tokens"]["inputs"]
    )
    assert (part["unknown"]["targets"], part["skipped_blank"]) == (0, 1)
