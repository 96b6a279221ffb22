"""Compiles a run's step and its validation for accelerators that are not here."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from t5x_ru.data.batch import Features, Lengths, make_batch
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.search import PauseAt, default_strategy
from t5x_ru.inference import programs
from t5x_ru.inference.runner import bucket_length
from t5x_ru.methods.registry import likelihood_loss
from t5x_ru.methods.scoring import score_batch, scored_features
from t5x_ru.models.interface import Parameters
from t5x_ru.models.parameters import assemble
from t5x_ru.models.registry import FAMILIES
from t5x_ru.parallel.sharding import sharding_of
from t5x_ru.training.step import Trainer


def compile_scoring(
    trainer: Trainer, rows: int, features: Features, options: DecodingOptions | None
) -> jax.stages.Compiled:
    """Compiles the validation loss for the largest batch that it can meet."""
    lengths = {name: feature.length and bucket_length(feature.length) for name, feature in features.items()}
    scored = scored_features(Lengths(lengths["inputs"], lengths["targets"]), lengths.get("labels", 0))
    batch = jax.tree.map(functools.partial(_by_rows, trainer, rows), make_batch([[]], scored))
    model, loss = (
        assemble(trainer.config, trainer.shapes.parameters),
        likelihood_loss(options.changed if options else {}),
    )
    with jax.set_mesh(trainer.mesh):
        return score_batch.lower(
            model, batch, dataclasses.replace(trainer.compute, packed=False), loss
        ).compile()


def trace_decoding(trainer: Trainer, rows: int, length: int, options: DecodingOptions) -> jax.stages.Traced:
    """Traces, as one program, those with which validation summarizes its largest batch."""
    config, compute = trainer.config, dataclasses.replace(trainer.compute, packed=True)

    def search(parameters: Parameters, source: jax.Array, row_options: RowOptions) -> Any:
        decoder = FAMILIES[config.family].decoder(assemble(config, parameters), compute)
        wanted, lengths = source[:, 0] >= 0, (source >= 0).sum(1)
        spans = programs.Spans(jnp.arange(rows), 0 * lengths, lengths)
        prefilled = decoder.prefill(jnp.maximum(source, 0), (source >= 0).astype(jnp.int32))
        documents = programs.Documents(
            programs.unpack(prefilled, spans, source.shape[1]), source, row_options
        )
        state = programs.start_rows(decoder, documents, default_strategy(options), options.steps)
        return programs.advance(decoder, state, wanted, PauseAt(options.steps, options.steps, 0))[1]

    row = np.zeros((1, bucket_length(length)), np.int32), RowOptions.of([options], [(0, 0)])
    with jax.set_mesh(trainer.mesh):
        arrays = jax.tree.map(functools.partial(_by_rows, trainer, rows), row)
        return jax.jit(search).trace(trainer.shapes.parameters, *arrays)


def _by_rows(trainer: Trainer, rows: int, row: np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        (rows, *row.shape[1:]), row.dtype, sharding=sharding_of(trainer.mesh, "batch")
    )
