"""The work in t5x_ru, with the attention, microbatches and batches of decoding that it picks itself."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from t5x_ru.checkpoints.loading import open_model
from t5x_ru.data.batch import make_batch
from t5x_ru.data.packing import pack
from t5x_ru.decoding.options import resolve_options
from t5x_ru.inference.summarizer import load_runner
from t5x_ru.ops.compute import Compute
from t5x_ru.ops.matmul import contract
from t5x_ru.parallel.sharding import make_mesh, sharding_of

from benchmarks.work import (
    INPUT_TOKENS,
    LEARNING_RATE,
    SEARCH,
    Decoding,
    Launch,
    Round,
    Tokens,
    Training,
    prefix_of,
)


def decoding(work: Decoding) -> Round:
    saved, mesh = open_model(work.folder), _mesh()
    runner = load_runner(saved, mesh, Compute.for_inference(mesh, work.dtype, "auto"))[1]
    options = resolve_options(saved.decoding, work.search, saved.config.vocab_size)
    calls = [[tokens] for tokens in work.inputs] if work.singly else [work.inputs]

    def run() -> list[Tokens]:
        return [best.tokens for inputs in calls for (best,) in runner.generate(inputs, options)]

    return run


def training(work: Training) -> Round:
    # Imported here, so that they do not count in the memory of decoding.
    from t5x_ru.planning import step_tuning
    from t5x_ru.planning.workload import Grid
    from t5x_ru.training.assembly import assemble_step
    from t5x_ru.training.configuration import read_request

    saved, mesh = open_model(work.folder), _mesh()
    rows = [[work.examples[index] for index in row] for row in pack(sizes_of(work.examples), work.lengths)]
    settings = read_request([]).defaults.replace(
        batch_size=work.rows, optimizer="adamw", dropout_rate=work.dropout, pack=max(map(len, rows)) > 1
    )
    parts = assemble_step(settings, saved.config, work.lengths, Compute.for_mesh(mesh, work.dtype), [None])
    choices = settings.step_choices
    load, placement = step_tuning.fit_to_devices(
        parts.workload, Grid(**mesh.shape), step_tuning.memory_limit(), choices, choices
    )
    trainer, microbatches = parts.trainer(load, placement, mesh), placement.microbatches
    rows += [[]] * (-len(rows) % work.rows)
    batches = [
        jax.tree.map(
            lambda part: part.reshape(microbatches, -1, part.shape[1]),
            make_batch(rows[start : start + work.rows], parts.features),
        )
        for start in range(0, len(rows), work.rows)
    ]
    placed = jax.device_put(batches, sharding_of(mesh, None, "batch"))
    state = trainer.start(saved.read_parameters(trainer.shapes.parameters))

    def run() -> float:
        nonlocal state
        losses = []
        for step, batch in enumerate(placed, 1):
            state, step_metrics = trainer.step(state, batch, step, LEARNING_RATE)
            losses.append(step_metrics.loss)
        jax.block_until_ready(state)
        return float(losses[0])

    return run


def launch(work: Launch) -> Round:
    settings = SEARCH | {"prefix": prefix_of(work.folder), "max_input_tokens": INPUT_TOKENS}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "t5x_ru", "summarize", "--model", str(work.folder), str(work.text)]
    command += [*flags, "--no-preset", f"--dtype={work.dtype}"]
    return lambda: [subprocess.run(command, check=True, capture_output=True).stdout.split()]


def product(size: int, dtype: str) -> Round:
    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
    square = jax.jit(lambda matrix: contract("ij,jk->ik", matrix, matrix))
    return lambda: square(matrix).block_until_ready().size


def sizes_of(examples: list[tuple[Tokens, Tokens]]) -> np.ndarray:
    return np.array([[len(inputs), len(targets)] for inputs, targets in examples])


def _mesh() -> jax.sharding.Mesh:
    return make_mesh(devices=jax.devices()[:1])
