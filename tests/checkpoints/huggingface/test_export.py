import dataclasses
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from t5x_ru import Summarizer
from t5x_ru.checkpoints.huggingface.export import export
from t5x_ru.checkpoints.loading import open_model
from t5x_ru.checkpoints.saved_model import SavedModel
from t5x_ru.models.parameters import initialize

import tiny
from real import rows_of

AWKWARD = ["Строка\nи вторая\n\n🎉 № 5 «ёж»… 10²", "  пробелы  </s> <extra_id_0> <0x41> "]


@pytest.fixture(scope="module")
def exported(trained_run, process, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    process("export", trained_run, out, without=["torch", "tensorflow"])
    return out


def test_the_tokenizer_gives_the_same_ids_and_text(exported, vocabulary):
    tokenizer = AutoTokenizer.from_pretrained(exported)
    for text in AWKWARD + [row["text"] for row in rows_of("news/test.jsonl.gz")]:
        ids = tokenizer(text).input_ids
        assert ids == [*vocabulary.encode(text), vocabulary.eos_id]
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.filterwarnings("ignore::t5x_ru.TruncationWarning")
def test_the_model_writes_the_same_summaries_with_its_own_settings(exported, trained_run, briefs):
    texts = [row["text"] for row in tiny.read_lines(briefs / "test.jsonl")] + AWKWARD + ["мост " * 300]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(exported),
        AutoModelForSeq2SeqLM.from_pretrained(exported),
    )
    inputs = tokenizer(
        ["кратко: " + text for text in texts], padding=True, truncation=True, return_tensors="pt"
    )
    expected = tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    assert len(set(expected)) > 3
    assert Summarizer.load(trained_run).summarize(texts) == expected
    assert Summarizer.load(exported).summarize(texts) == expected


def test_the_code_on_the_model_card_runs(exported, monkeypatch, capsys):
    card = (exported / "README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(exported)
    exec(card.split("```python")[1].split("```")[0])
    assert capsys.readouterr().out == Summarizer.load(exported).summarize(["..."])[0] + "\n"


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("scaled", [True, False])
def test_every_kind_of_head_means_the_same_in_transformers(vocabulary, tmp_path, tied, scaled):
    config = tiny.config(
        vocab_size=vocabulary.size, tie_embeddings=tied, scale_output=scaled, decoder_layers=1
    )
    saved = SavedModel(
        name="new",
        config=config,
        vocabulary=vocabulary,
        read_parameters=lambda shapes: initialize(config, 0, shapes),
        decoding={"decoder_start_token_id": 0, "eos_token_id": 1},
        prefix="",
        max_input_tokens=64,
    )
    export(saved, tmp_path)
    inputs, labels = (torch.tensor([[*vocabulary.encode(text), 1]]) for text in ("Мост открыт вчера", "Мост"))
    logits = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)(inputs, labels=labels).logits.detach()
    (found,) = Summarizer(saved).token_scores(["Мост открыт вчера"], ["Мост"])
    np.testing.assert_allclose(
        found, logits.log_softmax(-1).gather(-1, labels[..., None]).flatten(), atol=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_model_goes_a_parameter_at_a_time_into_the_same_files(
    trained_run, tmp_path, monkeypatch, dtype
):
    export(saved := open_model(trained_run), tmp_path / "whole", dtype=dtype, shard_bytes=50_000)
    monkeypatch.setattr("t5x_ru.checkpoints.huggingface.export._MOST_PROBED_PARAMETERS", 0)
    held, most = weakref.WeakValueDictionary(), []

    def read(shapes):
        held.update(found := saved.read_parameters(shapes))
        most.append(len(held))
        return found

    export(
        dataclasses.replace(saved, read_parameters=read), tmp_path / "parts", dtype=dtype, shard_bytes=50_000
    )
    assert tiny.contents(tmp_path / "parts") == tiny.contents(tmp_path / "whole") and max(most) <= 2


def test_a_folder_is_overwritten_only_when_asked_and_keeps_other_files(cli, trained_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "config.json").write_text('{"t5x_ru": {"prefix": ""}}')
    (tmp_path / "model-00001-of-00002.safetensors").write_text("an earlier model")
    before = tiny.contents(tmp_path)
    assert "--overwrite" in cli("export", trained_run, tmp_path, status=2).err
    assert tiny.contents(tmp_path) == before
    cli("export", trained_run, tmp_path, "--overwrite")
    assert {"notes.txt", "model.safetensors"} <= tiny.contents(tmp_path).keys()
    assert not (tmp_path / "model-00001-of-00002.safetensors").exists()
    cli("export", trained_run, trained_run, "--overwrite", status=2)


def test_what_a_user_has_made_of_an_export_is_never_overwritten(cli, trained_run, tmp_path):
    cli("export", trained_run, out := tmp_path / "out")
    AutoModelForSeq2SeqLM.from_pretrained(out).save_pretrained(tmp_path / "tuned")
    assert (
        "not an earlier export" in cli("export", trained_run, tmp_path / "tuned", "--overwrite", status=2).err
    )
    card = (out / "README.md").read_bytes()
    (out / "README.md").write_text("My own words")
    cli("export", trained_run, out, "--overwrite")
    assert (out / "README.md").read_text() == "My own words" and (out / "README.new.md").read_bytes() == card
    (out / "vocab.txt").touch()
    assert "vocab.txt, which no export wrote" in cli("export", trained_run, out, "--overwrite", status=2).err


@pytest.mark.parametrize("name", ["README.md", "config.json", "vocab.txt", "pytorch_model.bin"])
def test_files_that_no_export_wrote_are_never_overwritten(cli, trained_run, tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert (
        f"has {name}, and is not an earlier export"
        in cli("export", trained_run, tmp_path, "--overwrite", status=2).err
    )
    assert tiny.contents(tmp_path) == {name: b"{}"}


def test_an_empty_folder_is_filled_in_place_with_files_that_others_can_read(
    cli, trained_run, tmp_path, monkeypatch
):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    cli("export", trained_run, ".")
    modes = {path.name: path.stat().st_mode for path in Path().iterdir()}
    assert modes["model.safetensors"] == modes["config.json"]
    assert not any(name.startswith(".") for name in modes)
