"""Writes a model as a folder that transformers opens, without PyTorch."""

import dataclasses
import importlib.resources
import logging
import tempfile
from pathlib import Path

import jinja2
import numpy as np
from jaxtyping import Float

from t5x_ru.data.batch import Lengths, make_batch
from t5x_ru.decoding.options import resolve_options
from t5x_ru.errors import UserError, require_choice
from t5x_ru.hub.families import FAMILIES, write_config
from t5x_ru.hub.loading import CONFIG_FILE, GENERATION_FILE, OWN_SETTINGS, open_hub_folder
from t5x_ru.hub.tensors import PYTORCH_FILES, SAFETENSORS_FILES, SHARD_BYTES, write_tensors
from t5x_ru.hub.weights import their_tensors
from t5x_ru.inference import score_batch
from t5x_ru.models.config import Compute
from t5x_ru.models.parameters import Parameters, assemble, count_parameters, parameter_shapes
from t5x_ru.saved_model import SavedModel
from t5x_ru.sharding import host_mesh
from t5x_ru.storage import is_vacant, staged_folder, write_file, write_json
from t5x_ru.text import tokenizer_files

log = logging.getLogger(__name__)

_PROBE = "Указ № 5: «ёлки» Щукина…\nThe bridge is open 🎉", "Мост открыт.\nAt last"
_TOLERANCE = 1e-4


def export(
    saved: SavedModel,
    out: Path,
    overwrite: bool = False,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes weights, config, generation config, tokenizer and model card, and checks them by reading back.

    With `overwrite`, these take the place of the model files in `out`. Its other files stay.
    `dtype` is by default that of the model's own files.
    """
    require_choice("dtype", dtype, [None, "float32", "bfloat16"])
    saved = dataclasses.replace(saved, dtype=dtype or saved.dtype)
    if is_vacant(out):
        with staged_folder(out) as folder:
            _write(saved, folder, shard_bytes)
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file; choose a new folder for the export.")
    if not overwrite:
        raise UserError(
            f"{out} is not empty; choose a new folder, or replace the model in it with --overwrite."
        )
    with tempfile.TemporaryDirectory(prefix=".export", dir=out) as staging:
        (folder := Path(staging, "model")).mkdir()
        _write(saved, folder, shard_bytes)
        written = {path.replace(out / path.name) for path in sorted(folder.iterdir())}
    # Left behind, an earlier model's files would be read along with this one's.
    for pattern in (*SAFETENSORS_FILES, *PYTORCH_FILES, *tokenizer_files.FILES):
        for stale in set(out.glob(pattern)) - written:
            stale.unlink()


def _write(saved: SavedModel, folder: Path, shard_bytes: int) -> None:
    if saved.decoding.get("length_normalization", "transformers") != "transformers":
        log.warning("transformers lacks t5x's length penalty, so its beam search may choose other summaries.")
    expected = _write_weights(saved, folder, shard_bytes)
    special = {"pad_token_id": saved.config.pad_id}
    write_json(folder / GENERATION_FILE, special | saved.decoding)
    saved.vocabulary.save(folder, saved.max_input_tokens, saved.prefix)
    write_file(folder / "README.md", _model_card(saved))

    copy = open_hub_folder(folder, "The export")
    found = _probe(copy, copy.read_parameters(parameter_shapes(copy.config, host_mesh())))
    if _behaviour(copy) != _behaviour(saved) or not np.allclose(found, expected, rtol=0, atol=_TOLERANCE):
        raise UserError(
            f"The export of {saved.name} does not read back the same, and is discarded; check the disk."
        )


def _write_weights(saved: SavedModel, folder: Path, shard_bytes: int) -> Float[np.ndarray, "target"]:
    """Writes them with `config.json`, and returns the log-probabilities that they must give."""
    family = FAMILIES[saved.config.family]
    parameters = saved.read_parameters(parameter_shapes(saved.config, host_mesh()))
    expected = _probe(saved, parameters)
    if not np.isfinite(expected).all():
        raise UserError(f"{saved.name} gives scores that are not finite; export an earlier checkpoint.")
    config, parameters = family.for_export(saved.config, parameters)
    if saved.dtype != "float32":
        for name, value in parameters.items():
            parameters[name] = value.astype(saved.dtype).astype("float32")
        exact, expected = expected, _probe(dataclasses.replace(saved, config=config), parameters)
        if drift := np.abs(expected - exact).max():
            log.info("Rounding to %s moves a sample's log-probabilities by up to %.2g.", saved.dtype, drift)
    write_tensors(
        folder, dict(their_tensors(parameters, family.weight_map(config), config)), saved.dtype, shard_bytes
    )
    settings = write_config(config) | {
        "bos_token_id": saved.vocabulary.token_id(saved.vocabulary.roles.get("bos_token", "")),
        "tokenizer_class": saved.vocabulary.transformers_class,
        "dtype": saved.dtype,
        OWN_SETTINGS: {"prefix": saved.prefix},
    }
    write_json(folder / CONFIG_FILE, settings)
    return expected


def _probe(saved: SavedModel, parameters: Parameters) -> Float[np.ndarray, "target"]:
    length = min(saved.config.longest or 64, 64)
    text, summary = saved.vocabulary.encode_each(_PROBE)
    example = saved.vocabulary.framing.around((text, summary), (length, length))
    batch = make_batch([[example]], Lengths(length, length))
    return np.asarray(score_batch(assemble(saved.config, parameters), batch, Compute()))[0, : len(example[1])]


def _behaviour(saved: SavedModel) -> tuple:
    """All that decides a summary, weights aside."""
    ids = next(saved.vocabulary.encode_each(_PROBE, saved.prefix))
    options = resolve_options(saved.decoding, {}, saved.config.vocab_size)
    return ids, saved.vocabulary.decode(ids), saved.vocabulary.framing, options, saved.max_input_tokens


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
