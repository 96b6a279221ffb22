"""Cuts a model down to part of its vocabulary."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from t5x_ru.checkpoints.huggingface.families import format_of_model
from t5x_ru.checkpoints.lazy_parameters import LazyParameters
from t5x_ru.checkpoints.saved_model import SavedModel
from t5x_ru.errors import UserError
from t5x_ru.models.interface import Parameters
from t5x_ru.models.parameters import Shapes, vocabulary_tables
from t5x_ru.text.tokenizers.trimming import choose_pieces, keep_pieces


def trim(saved: SavedModel, texts: Iterable[str], size: int) -> SavedModel:
    """Returns the model with at most `size` pieces, and the same logits for those."""
    config, vocabulary = saved.config, saved.vocabulary
    format_of_model(config, saved.missing_module)  # the result is a Hugging Face folder
    if saved.missing_module and saved.training:
        raise UserError(
            f"{saved.name} has no trained {saved.missing_module}; trim the model it started from, or "
            "fine-tune it."
        )
    special = {name: getattr(config, name) for name in ("start_id", "end_id", "pad_id")}
    needed = [
        *special.values(),
        *vocabulary.templates.inputs.after,
        *vocabulary.encode_prefix(saved.prefix),
        *vocabulary.encode_prefix(saved.preset.get("prefix", "")),
    ]
    for options in saved.decoding, saved.preset:
        _map_ids(options, needed.append)
    kept = choose_pieces(vocabulary, texts, size, needed)
    saved = saved.verified()
    new_id = {old: new for new, old in enumerate(kept)}
    rows = [index for index in kept if index < config.vocab_size]  # some last special tokens have none
    moved: dict[str, Any] = {name: new_id[old] for name, old in special.items()}
    trimmed = dataclasses.replace(config, vocab_size=len(rows), **moved)

    def read_parameters(shapes: Shapes) -> Parameters:
        whole, padding = LazyParameters(saved), ((0, trimmed.padded_vocab_size - len(rows)), (0, 0))
        return {
            name: jax.device_put(
                np.pad(np.asarray(whole[name])[rows], padding)
                if name in vocabulary_tables(config)
                else whole[name],
                shape.sharding,
            )
            for name, shape in shapes.items()
        }

    return dataclasses.replace(
        saved,
        config=trimmed,
        vocabulary=keep_pieces(vocabulary, kept),
        read_parameters=read_parameters,
        decoding=_map_ids(saved.decoding, new_id.__getitem__),
        preset=_map_ids(saved.preset, new_id.__getitem__),
        substitutes=(),
        training={},  # its scores were those of the whole vocabulary
    )


def _map_ids(decoding: dict[str, Any], function: Callable[[int], Any]) -> dict[str, Any]:
    return {
        name: jax.tree.map(function, value) if name.endswith(("_token_id", "_ids")) else value
        for name, value in decoding.items()
    }
