"""Runs a model over lists of token sequences: sorted by length, in a few shapes, and back in order."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from t5x_ru import hosts
from t5x_ru.data.batch import Batch, Example, Lengths, fill_rows, make_batch
from t5x_ru.decoding.beam_search import beam_search
from t5x_ru.decoding.interface import Hypotheses
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.sampling import sample
from t5x_ru.models.config import Compute, ModelConfig
from t5x_ru.models.parameters import Parameters, assemble
from t5x_ru.models.stepper import TransformerStepper
from t5x_ru.sharding import shard_count, sharding_of
from t5x_ru.storage import cache_home
from t5x_ru.text.framing import Tokens

_SHORTEST_BUCKET = 64


class Generated(NamedTuple):
    tokens: list[int]  # with the end token, if one was reached
    score: float


def cache_compiled_programs() -> None:
    """Keeps compiled programs on disk for later processes, unless the user has chosen a place already."""
    # Of several hosts only the first would write, and the others might then compile other programs than it.
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "compiled"))


@dataclasses.dataclass(frozen=True)
class Runner:
    config: ModelConfig
    parameters: Parameters
    mesh: jax.sharding.Mesh
    compute: Compute
    batch_size: int | None = None

    def generate(
        self,
        inputs: Sequence[Tokens],
        options: DecodingOptions,
        seed: int = 0,
        progress: Callable[[int], object] = int,
    ) -> list[list[Generated]]:
        """Each input's candidates, best first. A sample depends on the seed and that input alone."""
        results: list[list[Generated]] = [[] for _ in inputs]
        for indices, rows, length in self._groups([len(tokens) for tokens in inputs]):
            tokens, segments = fill_rows(_padded([[inputs[index]] for index in indices], rows), length)
            seeds = np.zeros((rows, 2), np.uint32)
            seeds[: len(indices)] = [
                (seed, zlib.crc32(np.asarray(inputs[i], "<i4").tobytes())) for i in indices
            ]
            found = self._run(_generate, (tokens, segments, seeds), options=options)
            for index, *candidates in zip(indices, *found, strict=False):
                results[index] = [
                    Generated(written[:count].tolist(), float(score))
                    for written, count, score in zip(*candidates, strict=True)
                    if score > -np.inf
                ][: options.num_return_sequences]
            progress(len(indices))
        return results

    def log_probabilities(self, examples: Sequence[Example]) -> list[Float[np.ndarray, "target"]]:
        """The log-probability of each target token of each example."""
        results = [np.empty(0)] * len(examples)
        for indices, rows, length in self._groups([len(example[0]) for example in examples]):
            lengths = Lengths(length, _bucket(max(len(examples[index][1]) for index in indices)))
            batch = make_batch(_padded([[examples[index]] for index in indices], rows), lengths)
            for index, row in zip(indices, self._run(_log_probabilities, (batch,)), strict=False):
                results[index] = row[: len(examples[index][1])]
        return results

    def _groups(self, lengths: Sequence[int]) -> Iterator[tuple[list[int], int, int]]:
        """Yields the indices of a batch, with its row count and length. The longest come first."""
        shards = shard_count(self.mesh, "batch")
        default = (8 if self.mesh.devices.flat[0].platform == "cpu" else 32) * shards
        rows = min(self.batch_size or default, _power_of_two(len(lengths)))
        rows += -rows % shards
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        for start in range(0, len(order), rows):
            yield order[start : start + rows], rows, _bucket(lengths[order[start]])

    def _run(self, program: Callable, arrays: tuple, **static: Any) -> Any:
        """Every host has all the rows, runs its own, and gets all the results."""
        placed = hosts.spread(
            arrays,
            sharding_of(self.mesh, "batch"),
            lambda index: jax.tree.map(lambda part: part[index], arrays),
        )
        with jax.set_mesh(self.mesh):
            results = program(self.parameters, *placed, config=self.config, compute=self.compute, **static)
        return hosts.collect(results)


@functools.partial(jax.jit, static_argnames=("config", "compute", "options"))
def _generate(
    parameters: Parameters,
    inputs: Int[Array, "batch length"],
    segments: Int[Array, "batch length"],
    seeds: UInt32[Array, "batch 2"],
    *,
    config: ModelConfig,
    compute: Compute,
    options: DecodingOptions,
) -> Hypotheses:
    stepper = TransformerStepper(assemble(config, parameters), inputs, segments, compute)
    search = beam_search if options.num_beams > 1 else sample
    return search(stepper, segments[:, 0] > 0, jax.random.wrap_key_data(seeds, impl="threefry2x32"), options)


@functools.partial(jax.jit, static_argnames=("config", "compute"))
def _log_probabilities(
    parameters: Parameters, batch: Batch, *, config: ModelConfig, compute: Compute
) -> Float[Array, "batch target"]:
    log_probabilities = jax.nn.log_softmax(assemble(config, parameters)(batch, compute))
    return jnp.take_along_axis(log_probabilities, batch.targets[..., None], axis=-1)[..., 0]


def _padded(rows: list[list[Any]], count: int) -> list[list[Any]]:
    return rows + [[]] * (count - len(rows))


def _bucket(length: int) -> int:
    """Powers of two up to 512; above, where padding costs more than compiling, four to each doubling."""
    ceiling = max(_power_of_two(length), _SHORTEST_BUCKET)
    return ceiling if ceiling <= 512 else length + -length % (ceiling // 8)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
