"""Every way that weights are stored opens, and every way that a folder is wrong is named."""

import hashlib
import http.server
import json
import os
import shutil
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForSeq2SeqLM

from t5x_ru import Summarizer, UserError
from t5x_ru.hub.export import export
from t5x_ru.models.parameters import parameter_shapes
from t5x_ru.opening import open_model
from t5x_ru.sharding import host_mesh

from stand_ins import write


@pytest.fixture
def folder(stand_in, tmp_path):
    return shutil.copytree(stand_in("pegasus"), tmp_path / "model")


def parameters_of(folder):
    saved = open_model(folder)
    return saved.read_parameters(parameter_shapes(saved.config, host_mesh()))


def rewrite(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(change(tensors), folder / "model.safetensors", metadata={"format": "pt"})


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
    "no sinusoids": lambda folder: rewrite(folder, lambda tensors: without(tensors, "embed_positions")),
    "no prefix": lambda folder: rewrite(
        folder, lambda old: {name.removeprefix("model."): old[name] for name in old}
    ),
    "dead tensor": lambda folder: rewrite(folder, lambda old: old | {"model.encoder.version": torch.ones(1)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_the_same_however_they_are_stored(stand_in, folder, form):
    FORMS[form](folder)
    found = parameters_of(folder)
    for name, expected in parameters_of(stand_in("pegasus")).items():
        np.testing.assert_array_equal(found[name], expected, err_msg=name)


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


def test_an_export_that_reads_back_wrong_is_discarded(folder, tmp_path, monkeypatch):
    honest = safetensors.numpy.save_file

    def faulty(tensors, *where, **how):
        honest(
            tensors | {"model.encoder.layers.1.fc1.bias": 0 * tensors["model.encoder.layers.1.fc1.bias"]},
            *where,
            **how,
        )

    monkeypatch.setattr(safetensors.numpy, "save_file", faulty)
    with pytest.raises(UserError, match="does not read back the same"):
        export(open_model(folder), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


FAULTS = {
    "lacks tensor model.decoder.layers.0.fc1.bias": lambda f: rewrite(
        f, lambda old: without(old, "decoder.layers.0.fc1.bias")
    ),
    "unused tensor adapter": lambda f: rewrite(f, lambda old: old | {"adapter": torch.ones(1)}),
    "lm_head.weight differs": lambda f: rewrite(
        f, lambda old: old | {"lm_head.weight": torch.ones(1003, 32)}
    ),
    "not quantized": lambda f: rewrite(f, lambda old: {name: old[name].to(torch.int8) for name in old}),
    "has shape": lambda f: write(f, "config.json", vocab_size=1004),
    "model_type 'longt5'": lambda f: write(f, "config.json", model_type="longt5"),
    "no eos_token_id": lambda f: write(f, "config.json", eos_token_id=None),
    "no pad_token_id": lambda f: write(f, "config.json", pad_token_id=None),
    "decoder_ffn_dim differ": lambda f: write(f, "config.json", decoder_ffn_dim=64),
    "activation cannot be 'mish'": lambda f: write(f, "config.json", activation_function="mish"),
    "safetensors is cut off": lambda f: cut_off(f / "model.safetensors"),
    "bin is cut off": lambda f: (as_bin(f), cut_off(f / "pytorch_model.bin")),
    "not safe to open": lambda f: (as_bin(f), torch.save({"weight": Trap()}, f / "pytorch_model.bin")),
    "is listed in": lambda f: (as_shards(f), next(f.glob("model-0*")).unlink()),
    "add the tokenizer files": lambda f: (f / "spiece.model").unlink(),
    "not valid JSON": lambda f: cut_off(f / "config.json"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_folder_is_refused(folder, cause, monkeypatch):
    monkeypatch.chdir(folder)
    FAULTS[cause](folder)
    with pytest.raises(UserError, match=cause):
        parameters_of(folder)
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


def test_a_hub_revision_is_fetched_without_its_spare_files(process, stand_in, tmp_path):
    commit, fetched = "a" * 40, set()
    files = {path.name: path.read_bytes() for path in stand_in("pegasus").iterdir()}
    files |= {"pytorch_model.bin": b"a second copy", "modeling.py": b"code"}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            *_, action, name = self.path.partition("?")[0].split("/")
            if action == "tree":
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(files[n]), "oid": "b" * 40} for n in files]
                ).encode()
            elif action == "revision" and name in ("v2", commit):
                body = json.dumps(
                    {"id": "some/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            else:
                body = files.get(name, b"") if action == commit else b""
                fetched.add(name)
            self.send_response(200 if body else 404)
            headers = {
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha1(body).hexdigest(),
                "Content-Length": len(body),
            }
            for header in (headers | ({} if body else {"X-Error-Code": "RevisionNotFound"})).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "",
        }
        process("export", "some/model", tmp_path / "out", "--revision", "v2", offline=False, **hub)
        assert fetched & files.keys() == {"config.json", "spiece.model", "model.safetensors"}
        refusal = process(
            "export", "some/model", tmp_path / "no", "--revision", "v3", offline=False, status=2, **hub
        )
        server.shutdown()
    assert "has no revision v3" in refusal.err
