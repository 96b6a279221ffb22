"""Writes a model as a folder that transformers opens, without PyTorch."""

import collections
import contextlib
import dataclasses
import importlib.resources
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jinja2
import numpy as np
from jaxtyping import Float

from t5x_ru.checkpoints.huggingface.families import format_of_model, write_config
from t5x_ru.checkpoints.huggingface.loading import open_hub_folder
from t5x_ru.checkpoints.huggingface.model_files import CONFIG_FILE, GENERATION_FILE
from t5x_ru.checkpoints.huggingface.tensors import SHARD_BYTES, checksum, open_tensors, write_tensors
from t5x_ru.checkpoints.huggingface.weight_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILES,
    PYTORCH_FILES,
    SAFETENSORS_FILES,
)
from t5x_ru.checkpoints.huggingface.weights import tensor_shapes, their_tensors
from t5x_ru.checkpoints.lazy_parameters import LazyParameters
from t5x_ru.checkpoints.saved_model import SavedModel
from t5x_ru.data.batch import Lengths, make_batch
from t5x_ru.decoding.options import resolve_options
from t5x_ru.errors import UserError, require_choice
from t5x_ru.io.storage import is_vacant, read_json, staged_folder, write_file, write_json
from t5x_ru.methods.scoring import score_batch
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.interface import Parameters
from t5x_ru.models.parameters import assemble, count_parameters, parameter_shapes
from t5x_ru.ops.compute import Compute
from t5x_ru.parallel.sharding import host_mesh
from t5x_ru.text.tokenizers import tokenizer_files

log = logging.getLogger(__name__)

_PROBE = "Указ № 5: «ёлки» Щукина…\nThe bridge is open 🎉", "Мост открыт.\nAt last"
_TOLERANCE = 1e-4
_MOST_PROBED_PARAMETERS = 650_000_000  # scoring a sample takes the whole model in memory
_CARD_FILE = "README.md"
_OWN_FILES = (
    *SAFETENSORS_FILES,
    tokenizer_files.DEFINITION_FILE,
    tokenizer_files.SETTINGS_FILE,
    *tokenizer_files.SENTENCEPIECE_FILES,
    CONFIG_FILE,
    GENERATION_FILE,
    _CARD_FILE,
)
MODEL_FILES = (*_OWN_FILES, *PYTORCH_FILES, *tokenizer_files.FILES)


class _Expected(NamedTuple):
    """This is what an export must give when it is read back."""

    checksums: dict[str, int]  # of its tensors
    scores: Float[np.ndarray, "target"] | None  # of a sample


def export(
    saved: SavedModel,
    out: Path,
    overwrite: bool = False,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> str:
    """Writes weights, config, generation config, tokenizer and model card, and checks them by reading back.

    With `overwrite`, these take the place of an earlier export in `out`. The folder's other files stay.
    `dtype` is by default that of the model's own files. Returns the name of the model that was written,
    which is another checkpoint of its run if this one is damaged.
    """
    require_choice("dtype", dtype, [None, "float32", "bfloat16"])
    format_of_model(saved.config, saved.missing_module)
    if saved.vocabulary.extension:
        raise UserError(
            "A word vocabulary has no Hugging Face form, as no tokenizer there numbers a document's own "
            "words; train with pieces for a model to export."
        )
    saved = dataclasses.replace(saved, dtype=dtype or saved.dtype)
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; choose a new folder for the export.")
    if not (overwrite or is_vacant(out)):
        raise UserError(
            f"{out} is not empty; choose a new folder, or replace an export in it with --overwrite."
        )
    if any((out / name).exists() for name in (ADAPTER_CONFIG_FILE, *ADAPTER_FILES)):
        raise UserError(f"{out} has an adapter, which would be applied to the export; choose another folder.")
    earlier = sorted({path for pattern in MODEL_FILES for path in out.glob(pattern)})
    if earlier and not _is_export(out):
        raise UserError(
            f"{out} has {', '.join(path.name for path in earlier)}, and is not an earlier export; "
            "move those files away, or choose another folder."
        )
    if foreign := [path.name for path in earlier if not any(map(path.match, _OWN_FILES))]:
        raise UserError(
            f"{out} has {', '.join(foreign)}, which no export wrote; move that away, or choose another."
        )
    card_is_edited = (out / _CARD_FILE) in earlier and _is_card_edited(out)
    with staged_folder(out) as folder:
        name = _write(saved, folder, shard_bytes)
        if card_is_edited:
            (folder / _CARD_FILE).rename(folder / "README.new.md")
            earlier.remove(out / _CARD_FILE)
            log.warning(
                "%s has been edited, so it stays, and the new card is README.new.md.", out / _CARD_FILE
            )
        written = {path.name for path in folder.iterdir()}
    for path in earlier:  # left behind, they would be read along with this model's
        if path.name not in written:
            path.unlink()
    return name


def own_files(folder: Path) -> list[Path]:
    """Lists the files that an export wrote there, with its card even if that has been edited."""
    return sorted({path for pattern in _OWN_FILES for path in folder.glob(pattern)})


def _is_export(folder: Path) -> bool:
    with contextlib.suppress(UserError, FileNotFoundError):
        settings = read_json(folder / CONFIG_FILE)
        # transformers keeps our key when it saves the model again, and adds its version.
        return tokenizer_files.OWN_SETTINGS in settings and "transformers_version" not in settings
    return False


def _is_card_edited(folder: Path) -> bool:
    written = read_json(folder / CONFIG_FILE)[tokenizer_files.OWN_SETTINGS].get("card_crc32")
    return written not in (None, zlib.crc32((folder / _CARD_FILE).read_bytes()))


def _write(saved: SavedModel, folder: Path, shard_bytes: int) -> str:
    for difference in _differences(saved):
        log.warning(difference)
    saved, expected = _write_weights(saved, folder, shard_bytes)
    special = {"pad_token_id": saved.config.pad_id}
    if not saved.missing_module:
        write_json(folder / GENERATION_FILE, special | saved.decoding)
    saved.vocabulary.save(folder, saved.max_input_tokens, saved.prefix)
    write_file(folder / _CARD_FILE, _model_card(saved))

    failure = f"The export of {saved.name} does not read back the same, and is discarded; check the disk."
    try:
        copy = open_hub_folder(folder, "the export")
        is_same = _reads_back(copy, folder, expected, saved.dtype)
    except UserError as error:
        raise UserError(f"{failure} ({error})") from None
    if _behaviour(copy) != _behaviour(saved) or not is_same:
        raise UserError(failure)
    return saved.name


def _differences(saved: SavedModel) -> list[str]:
    """Returns what transformers will do otherwise, for want of something that the model uses."""
    own, found = resolve_options(saved.decoding, {}, saved.config.vocab_size).own, []
    if own.pop("length_normalization", None):
        found.append(
            "transformers lacks t5x's length penalty, so its beam search may choose other summaries."
        )
    if alpha := own.pop("entmax_alpha", None):
        found.append(
            f"This model decodes with {alpha:g}-entmax, and transformers will apply softmax to its logits. "
            "Greedy search writes the same. Beam search and scores differ, and sampling draws from a flatter "
            "distribution, with tokens that entmax rules out. t5x_ru opens this export with entmax."
        )
    if not getattr(saved.config, "share_embeddings", True):
        found.append("The encoder has an embedding of its own, which takes transformers 5; 4 reads only one.")
    if own:
        found.append(
            f"transformers lacks {' and '.join(own)}, so its beam search may choose other summaries."
        )
    return found


def _write_weights(saved: SavedModel, folder: Path, shard_bytes: int) -> tuple[SavedModel, _Expected]:
    """Writes them with `config.json`, a tensor at a time. Also returns the model that was read."""
    family, is_small = format_of_model(saved.config, saved.missing_module), _is_probed(saved)
    # This reading finds any damage before a file is written, and keeps only a small model.
    saved, kept = saved.load(host_mesh()) if is_small else (saved.verified(), None)
    stored: Any = kept or collections.ChainMap({}, cast(Any, LazyParameters(saved)))
    config, parameters = family.for_export(saved.config, stored)
    scores = _expected_scores(saved, stored, config, parameters) if is_small else None
    weights, checksums = family.weight_map(config), dict[str, int]()
    shapes = tensor_shapes(weights, config)
    shapes |= {name: shapes[source] for name, source in weights.copies.items()} | weights.fillers

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in their_tensors(parameters, weights, config):
            checksums[name] = _rounded_checksum(tensor, saved.dtype)
            yield from (
                (own, tensor)
                for own in [name, *(copy for copy in weights.copies if weights.copies[copy] == name)]
            )
        yield from ((name, np.zeros(shape)) for name, shape in weights.fillers.items())

    write_tensors(folder, shapes, tensors(), saved.dtype, shard_bytes)
    settings = write_config(config, saved.missing_module) | {
        "bos_token_id": saved.vocabulary.token_id(saved.vocabulary.roles.get("bos_token", "")),
        "tokenizer_class": saved.vocabulary.transformers_class,
        "dtype": saved.dtype,
        tokenizer_files.OWN_SETTINGS: {
            "prefix": saved.prefix,
            "preset": saved.preset,
            "published": saved.published,
            "trained_on": saved.trained_on_key,
            "card_crc32": zlib.crc32(_model_card(saved).encode()),
        },
    }
    write_json(folder / CONFIG_FILE, settings)
    return saved, _Expected(checksums, scores)


def _is_probed(saved: SavedModel) -> bool:
    return count_parameters(saved.config) <= _MOST_PROBED_PARAMETERS


def _rounded_checksum(tensor: np.ndarray, dtype: str) -> int:
    return checksum(np.ascontiguousarray(tensor, dtype))


def _expected_scores(
    saved: SavedModel, stored: Parameters, config: ModelConfig, exported: Parameters
) -> Float[np.ndarray, "target"]:
    """Returns what the export must score a sample: the model's own scores, unless it is rounded."""
    exact = _probe(saved, stored)
    if not np.isfinite(exact).all():
        raise UserError(f"{saved.name} gives scores that are not finite; export an earlier checkpoint.")
    if saved.dtype == "float32":
        return exact
    for name, value in exported.items():
        exported[name] = value.astype(saved.dtype).astype("float32")
    rounded = _probe(dataclasses.replace(saved, config=config), exported)
    if drift := np.abs(rounded - exact).max():
        log.info("Rounding to %s moves a sample's log-probabilities by up to %.2g.", saved.dtype, drift)
    return rounded


def _reads_back(copy: SavedModel, folder: Path, expected: _Expected, dtype: str) -> bool:
    found = open_tensors(folder)
    if any(_rounded_checksum(found[name].read(), dtype) != own for name, own in expected.checksums.items()):
        return False
    if expected.scores is None:
        return True
    scores = _probe(copy, copy.read_parameters(parameter_shapes(copy.config, host_mesh())))
    return np.allclose(scores, expected.scores, rtol=0, atol=_TOLERANCE)


def _probe(saved: SavedModel, parameters: Parameters) -> Float[np.ndarray, "target"]:
    length, vocabulary = min((saved.config.longest or 128) // 2, 64), saved.vocabulary
    example = vocabulary.templates.around(
        _probe_ids(saved), (max(length, vocabulary.templates.inputs.size + 1), length)
    )
    batch = make_batch([[example]], Lengths(*map(len, example)).features)
    return np.asarray(score_batch(assemble(saved.config, parameters), batch, Compute()).log_probability)[0]


def _probe_ids(saved: SavedModel) -> tuple[list[int], list[int]]:
    (text,), (summary,) = (
        saved.vocabulary.encode_documents(_PROBE[:1], saved.prefix),
        saved.vocabulary.encode_summaries([_PROBE[1]], [_PROBE[0]]),
    )
    return text, summary


def _behaviour(saved: SavedModel) -> tuple:
    """Returns all that decides a summary, weights aside."""
    ids = _probe_ids(saved)
    options = resolve_options(saved.decoding, {}, saved.config.vocab_size)
    # Opening a folder adds the tokenizer's end token to any others.
    ends = tuple(sorted({*options.eos_token_id, saved.vocabulary.eos_id}))
    options = dataclasses.replace(options, eos_token_id=ends)
    return ids, saved.vocabulary.decode(ids[0]), saved.vocabulary.templates, options, saved.max_input_tokens


def _model_card(saved: SavedModel) -> str:
    source = (
        importlib.resources.files("t5x_ru.checkpoints.huggingface")
        .joinpath("model_card.md.jinja")
        .read_text(encoding="utf-8")
    )
    template = jinja2.Template(
        source,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    steps = resolve_options(saved.decoding, {}, saved.config.vocab_size).steps
    return template.render(
        model=saved,
        kind=format_of_model(saved.config, saved.missing_module).model_type,
        parameters=count_parameters(saved.config),
        prefix=repr(saved.prefix),
        template=saved.vocabulary.templates.inputs,
        capacity=saved.config.input_capacity(saved.max_input_tokens, steps),
        differences=_differences(saved),
    )
