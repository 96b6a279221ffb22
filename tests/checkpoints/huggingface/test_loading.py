"""Every way that weights are stored opens, and every way that a folder is wrong is named."""

import dataclasses
import os
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForSeq2SeqLM

from t5x_ru import Summarizer, UserError
from t5x_ru.checkpoints.huggingface.export import export
from t5x_ru.checkpoints.huggingface.tensors import write_tensors
from t5x_ru.checkpoints.loading import open_model
from t5x_ru.models import bart
from t5x_ru.models.registry import FAMILIES

from stand_ins import as_flax, assert_same_parameters, assert_same_scores, parameters_of, rewrite, write


@pytest.fixture
def folder(stand_in, tmp_path):
    return shutil.copytree(stand_in("pegasus"), tmp_path / "model")


def without(tensors, *words):
    return {name: tensor for name, tensor in tensors.items() if not any(word in name for word in words)}


def as_shards(folder):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="50KB")


def as_bin(folder, **how):
    torch.save(
        AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin", **how
    )
    (folder / "model.safetensors").unlink()


def as_bin_shards(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    files = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    write(folder, "pytorch_model.bin.index.json", weight_map=files)
    (folder / "model.safetensors").unlink()


FORMS = {
    "shards": as_shards,
    "bin": as_bin,
    "bin shards": as_bin_shards,
    "bin of old PyTorch": lambda folder: as_bin(folder, _use_new_zipfile_serialization=False),
    "flax": as_flax,
    "flax shards": lambda folder: as_flax(folder, shards=3),
    "flax safetensors": lambda folder: as_flax(folder, safe=True),
    "no sinusoids": lambda folder: rewrite(folder, lambda tensors: without(tensors, "embed_positions")),
    "no prefix": lambda folder: rewrite(
        folder, lambda old: {name.removeprefix("model."): old[name] for name in old}
    ),
    "dead tensor": lambda folder: rewrite(folder, lambda old: old | {"model.encoder.version": torch.ones(1)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_the_same_however_they_are_stored(stand_in, folder, form):
    FORMS[form](folder)
    assert_same_parameters(folder, stand_in("pegasus"))


@pytest.mark.parametrize(
    ("name", "task"), [("rut5_base", "Seq2SeqLM"), ("rugpt3", "CausalLM"), ("rubert", "PreTraining")]
)
def test_flax_weights_of_the_other_families_are_the_same_too(stand_in, tmp_path, name, task):
    as_flax(shutil.copytree(stand_in(name), tmp_path / "flax"), task)
    assert_same_parameters(tmp_path / "flax", stand_in(name))


def test_three_separate_tables_run_and_export_as_in_transformers(folder, tmp_path):
    """transformers 5 gives each stack an embedding of its own when the config unties the head."""
    torch.manual_seed(0)
    names = "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"
    rewrite(folder, lambda old: old | {name: 0.2 * torch.randn(1003, 32) for name in names})
    write(folder, "config.json", tie_word_embeddings=False)
    assert_same_scores(folder, AutoModelForSeq2SeqLM.from_pretrained(folder))
    export(open_model(folder), tmp_path / "out")
    assert_same_scores(folder, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out"))
    assert "takes transformers 5" in (tmp_path / "out/README.md").read_text()


def test_a_head_that_differs_against_the_config_is_reported(stand_in, caplog):
    assert open_model(stand_in("mbart_cc25")).config.tie_embeddings and not caplog.text
    assert not open_model(stand_in("mbart_untied")).config.tie_embeddings
    assert "ties the head" in caplog.text


def test_a_parameter_that_the_weight_map_overlooks_is_an_error(folder, tmp_path, monkeypatch):
    saved, whole = open_model(folder), bart.weight_map

    def forgetful(config):
        weights = whole(config)
        return dataclasses.replace(weights, names=without(weights.names, "decoder.final_norm"))

    family = FAMILIES[saved.config.family]
    formats = (dataclasses.replace(family.hub_formats[0], weight_map=forgetful),)
    monkeypatch.setitem(FAMILIES, saved.config.family, dataclasses.replace(family, hub_formats=formats))
    rewrite(
        bare := shutil.copytree(folder, tmp_path / "bare"), lambda old: without(old, "decoder.layer_norm")
    )
    for attempt in lambda: parameters_of(bare), lambda: export(saved, tmp_path / "out"):
        with pytest.raises(UserError, match=r"decoder\.final_norm\.bias has no Hugging Face name"):
            attempt()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_comes_back_bit_for_bit(folder, tmp_path, dtype):
    rewrite(folder, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    export(open_model(folder), tmp_path / "out")
    before, after = (
        safetensors.torch.load_file(path / "model.safetensors") for path in (folder, tmp_path / "out")
    )
    assert before.keys() == after.keys()
    assert all(after[name].dtype == dtype and torch.equal(after[name], before[name]) for name in before)


def test_a_sharded_bfloat16_export_opens_in_transformers(folder, tmp_path):
    export(open_model(folder), tmp_path / "out", dtype="bfloat16", shard_bytes=70_000)
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 1 and max(sizes) < 80_000
    source, copy = (AutoModelForSeq2SeqLM.from_pretrained(path) for path in (folder, tmp_path / "out"))
    assert copy.dtype == torch.bfloat16
    for name, tensor in copy.named_parameters():
        assert torch.equal(tensor, source.get_parameter(name).bfloat16()), name


@pytest.mark.parametrize("most_probed", [0, 10**9])
def test_an_export_that_reads_back_wrong_is_discarded(folder, tmp_path, monkeypatch, most_probed):
    def faulty(out, shapes, tensors, *rest):
        changed = ((name, tensor * (name != "model.encoder.layers.1.fc1.bias")) for name, tensor in tensors)
        write_tensors(out, shapes, changed, *rest)

    monkeypatch.setattr("t5x_ru.checkpoints.huggingface.export.write_tensors", faulty)
    monkeypatch.setattr("t5x_ru.checkpoints.huggingface.export._MOST_PROBED_PARAMETERS", most_probed)
    with pytest.raises(UserError, match="does not read back the same"):
        export(open_model(folder), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


def zero_a_page(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    path.write_bytes(content)


def test_a_zeroed_page_of_an_export_is_found(folder, tmp_path):
    export(open_model(folder), tmp_path / "out")
    zero_a_page(tmp_path / "out/model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is cut off or damaged \(.* fails its checksum"):
        parameters_of(tmp_path / "out")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


FAULTS = {
    "lacks tensor model.decoder.layers.0.fc1.bias": lambda f: rewrite(
        f, lambda old: without(old, "decoder.layers.0.fc1.bias")
    ),
    "unused tensor adapter": lambda f: rewrite(f, lambda old: old | {"adapter": torch.ones(1)}),
    "lacks tensor lm_head.weight": lambda f: write(f, "config.json", tie_word_embeddings=False),
    "not quantized": lambda f: rewrite(f, lambda old: {name: old[name].to(torch.int8) for name in old}),
    "has shape": lambda f: write(f, "config.json", vocab_size=1004),
    "model_type 'longt5'": lambda f: write(f, "config.json", model_type="longt5"),
    "decoder_start_token_id, 5000": lambda f: write(f, "config.json", decoder_start_token_id=5000),
    "decoder_ffn_dim differ": lambda f: write(f, "config.json", decoder_ffn_dim=64),
    "activation cannot be 'mish'": lambda f: write(f, "config.json", activation_function="mish"),
    "safetensors is cut off": lambda f: cut_off(f / "model.safetensors"),
    "bin is cut off": lambda f: (as_bin(f), cut_off(f / "pytorch_model.bin")),
    "bin is cut off or damaged": lambda f: (as_bin(f), zero_a_page(f / "pytorch_model.bin")),
    "bin is cut off, or": lambda f: (
        as_bin(f),
        (f / "pytorch_model.bin").write_bytes(b"X\x02\0\0\0\xff\xff"),
    ),
    "msgpack is cut off": lambda f: (as_flax(f), cut_off(f / "flax_model.msgpack")),
    "lists no shards": lambda f: (as_shards(f), write(f, "model.safetensors.index.json", weight_map=[])),
    "git lfs pull": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "only TensorFlow weights": lambda f: (f / "model.safetensors").rename(f / "tf_model.h5"),
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "not safe to open": lambda f: (as_bin(f), torch.save({"weight": Trap()}, f / "pytorch_model.bin")),
    "is listed in": lambda f: (as_shards(f), next(f.glob("model-0*")).unlink()),
    "add the tokenizer files": lambda f: (f / "spiece.model").unlink(),
    "not valid JSON": lambda f: cut_off(f / "config.json"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_folder_is_refused(folder, cause, monkeypatch):
    monkeypatch.chdir(folder)
    FAULTS[cause](folder)
    with pytest.raises(UserError, match=cause) as refusal:
        parameters_of(folder)
    assert "\n" not in str(refusal.value)
    assert not (folder / "sprung").exists()


def test_a_bin_file_without_torch_names_the_remedy(process, stand_in):
    result = process("summarize", "--model", stand_in("fred_t5"), stdin=b"text", without=["torch"], status=2)
    assert "pip install torch" in result.err


def test_lengths_up_to_the_models_positions_work_and_longer_ones_are_refused(cli, folder, briefs, tmp_path):
    model, long = Summarizer.load(folder), "слово " * 200
    with pytest.warns(match="truncated to 96"):
        ((best,),) = model.candidates([long], num_beams=1, min_new_tokens=96, max_new_tokens=96)
    assert len(best.tokens) == 96
    for attempt in (
        lambda: model.summarize([long], max_input_tokens=97),
        lambda: model.summarize([long], max_new_tokens=97),
        lambda: model.score(["мост"], [long]),
    ):
        with pytest.raises(UserError, match="only 96 positions"):
            attempt()
    arguments = ["--init", folder, "--data", briefs, "--out", tmp_path / "run"]
    assert (
        "only 96" in cli("finetune", *arguments, "--gin.TASK_FEATURE_LENGTHS={'inputs': 128}", status=2).err
    )


def test_a_generation_setting_that_we_lack_is_reported(folder, caplog):
    write(folder, "config.json", encoder_no_repeat_ngram_size=3, typical_p=1.0)
    open_model(folder)
    assert "encoder_no_repeat_ngram_size=3" in caplog.text and "typical_p" not in caplog.text


def test_language_codes_are_checked(stand_in):
    for name, cause in ("mbart_50", "did you mean ru_RU"), ("pegasus", "no language codes"):
        with pytest.raises(UserError, match=cause):
            Summarizer.load(stand_in(name), src_lang="ru_ru")
