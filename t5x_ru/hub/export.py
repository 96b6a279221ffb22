"""Writes a model as a folder that transformers opens, without PyTorch."""

import importlib.resources
import tempfile
from pathlib import Path

import jinja2
import safetensors.numpy

from t5x_ru.errors import UserError
from t5x_ru.hub.loading import CONFIG_FILE, FAMILIES, GENERATION_FILE, OWN_SETTINGS
from t5x_ru.hub.tensors import PYTORCH_FILES, SAFETENSORS_FILES
from t5x_ru.hub.weights import write_tensors
from t5x_ru.models.parameters import count_parameters, parameter_shapes
from t5x_ru.saved_model import SavedModel
from t5x_ru.sharding import host_mesh
from t5x_ru.storage import is_vacant, staged_folder, write_file, write_json
from t5x_ru.text import vocabulary


def export(saved: SavedModel, out: Path, overwrite: bool = False) -> None:
    """Writes weights, config, generation config, tokenizer and model card.

    With `overwrite`, these take the place of the model files in `out`. Its other files stay.
    """
    if is_vacant(out):
        with staged_folder(out) as folder:
            _write(saved, folder)
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file; choose a new folder for the export.")
    if not overwrite:
        raise UserError(
            f"{out} is not empty; choose a new folder, or replace the model in it with --overwrite."
        )
    with tempfile.TemporaryDirectory(prefix=".export", dir=out) as staging:
        _write(saved, Path(staging))
        written = {path.replace(out / path.name) for path in sorted(Path(staging).iterdir())}
    # Left behind, an earlier model's files would be read along with this one's.
    for pattern in (*SAFETENSORS_FILES, *PYTORCH_FILES, *vocabulary.FILES):
        for stale in set(out.glob(pattern)) - written:
            stale.unlink()


def _write(saved: SavedModel, folder: Path) -> None:
    family = FAMILIES["t5"]
    parameters = saved.read_parameters(parameter_shapes(saved.config, host_mesh()))
    config, parameters = family.for_export(saved.config, parameters)
    tensors = dict(write_tensors(parameters, family.weight_map(config), config))
    safetensors.numpy.save_file(tensors, folder / SAFETENSORS_FILES[0], metadata={"format": "pt"})
    settings = family.write_config(config) | {
        "is_encoder_decoder": True,
        OWN_SETTINGS: {"prefix": saved.prefix},
    }
    write_json(folder / CONFIG_FILE, settings)
    write_json(folder / GENERATION_FILE, {"pad_token_id": config.pad_id} | saved.decoding)
    saved.vocabulary.save(folder, saved.max_input_tokens)
    write_file(folder / "README.md", _model_card(saved))


def _model_card(saved: SavedModel) -> str:
    source = (
        importlib.resources.files("t5x_ru.hub").joinpath("model_card.md.jinja").read_text(encoding="utf-8")
    )
    template = jinja2.Template(
        source,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(model=saved, parameters=count_parameters(saved.config), prefix=repr(saved.prefix))
