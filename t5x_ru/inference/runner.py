"""Runs a model over lists of token sequences: sorted by length, in a few shapes, and back in order."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax

from t5x_ru.data.batch import Example, Lengths, make_batch
from t5x_ru.decoding.interface import DecodingStrategy
from t5x_ru.decoding.options import DecodingOptions, next_power_of_two
from t5x_ru.errors import UserError
from t5x_ru.evaluation.likelihood import TokenScores
from t5x_ru.inference.drafting import DraftPolicy
from t5x_ru.inference.engine import Engine, EngineSizes, Generated, Job, spread_rows
from t5x_ru.inference.memory import device_bytes, search_bytes
from t5x_ru.layers.variables import copy_structure
from t5x_ru.methods.cross_entropy import CrossEntropy
from t5x_ru.methods.scoring import SOFTMAX, score_batch, scored_features
from t5x_ru.models.interface import Model
from t5x_ru.models.registry import FAMILIES, cost_model
from t5x_ru.ops.allocator import release_freed_memory
from t5x_ru.ops.autotune import choose_attention, list_candidates
from t5x_ru.ops.backends import AUTO, PLAIN
from t5x_ru.ops.compute import Compute
from t5x_ru.parallel import hosts
from t5x_ru.parallel.sharding import shard_count
from t5x_ru.text.tokenizers.templates import Tokens

_CPU_SEQUENCES = 128  # side by side; with fewer, the matmuls wait for their weights
_SEQUENCES = 1024  # on an accelerator, if its memory holds them
_FEWEST_SEQUENCES = 16  # on a device; a smaller batch saves too little to repay compiling it
_CPU_DRAFTS, _DRAFTS = (2, 3), (16, 7)  # the most rows on a device that verify drafts, and their length
_PREFILL_TOKENS = 1 << 13  # that an accelerator encodes at once
_FEW_DOCUMENTS = 64  # up to this many are all encoded at one row length
_CAPACITY_GRAIN = 64  # steps of the KV cache
_CPU_CACHE_BYTES = 100 << 20  # of a batch, unless half the weights are larger still
_CPU_STREAMS = 2  # batches at once; one keeps the cores busy through the small operations of the other
# Operations of a call, from which more shapes save more time than compiling them takes.
_CPU_LONG_WORK, _ACCELERATOR_LONG_WORK = 1e12, 1e14
_LEAST_TUNED_TOKENS = 1 << 15  # of a call; with fewer, checking attention kernels takes longer than they save


class Group(NamedTuple):
    """This is a batch: its documents, and its shape."""

    indices: list[int]
    rows: int
    length: int


class Runner:
    """A runner chooses the shapes and the engines with which a model summarizes and scores."""

    def __init__(
        self, model: Model, mesh: jax.sharding.Mesh, compute: Compute, scorer: Model | None = None
    ) -> None:
        """Takes `model` over, and puts it in its decoding form.

        A `scorer` is the same model as it is stored, which compiles faster, if that is in memory anyway.
        """
        self._scorer = scorer or model
        self._mesh, self._compute = mesh, dataclasses.replace(compute, packed=False)
        self._weights = sum(weight.size for weight in jax.tree.leaves(model))
        with jax.set_mesh(mesh):
            self._decoder = FAMILIES[model.config.family].decoder(model, compute)
        self._compiled: set[tuple] = set()
        self._capacities: set[int] = set()
        self._on_one_cpu = compute.on_cpu and mesh.size == 1
        rows, length = _CPU_DRAFTS if compute.on_cpu else _DRAFTS
        self._drafts = DraftPolicy(rows * shard_count(mesh, "batch"), length)
        release_freed_memory()

    def require_capacity(self, length: int, options: DecodingOptions, rows: int = 1) -> None:
        """Refuses a search of `rows` documents at a time, if it cannot fit in memory."""
        needed = self._search_bytes(length, options) * -(-rows // shard_count(self._mesh, "batch"))
        if needed > self._free_bytes:
            options_to_lower = "batch_size, " * (rows > 1) + "max_input_tokens, num_beams or max_new_tokens"
            raise UserError(
                f"Reading {length:,} tokens and writing {options.width:,} x {options.steps:,}"
                + f", for {rows:,} documents at a time," * (rows > 1)
                + f" takes about {needed / 1e9:,.0f} GB, and the device has {self._free_bytes / 1e9:,.0f} "
                f"GB to spare; lower {options_to_lower}."
            )

    def _search_bytes(self, length: int, options: DecodingOptions) -> int:
        compute = dataclasses.replace(self._compute, attention=PLAIN)
        return search_bytes(self._scorer.config, length, options, compute, self._mesh.shape["tensor"])

    @functools.cached_property
    def _free_bytes(self) -> int:
        weights = (
            self._weights
            * self._compute.weight_itemsize
            // (self._mesh.shape["fsdp"] * self._mesh.shape["tensor"])
        )
        return device_bytes(self._mesh) - weights

    def generate(
        self,
        inputs: Sequence[Tokens],
        options: DecodingOptions,
        seed: int = 0,
        progress: Callable[[int], object] = int,
        batch_size: int | None = None,
        strategy: type[DecodingStrategy] | None = None,
    ) -> list[list[Generated]]:
        """Returns each input's candidates, best first. A sample depends on the seed and that input alone."""
        jobs = [Job(tokens, options, seed) for tokens in inputs]
        is_long = self._is_long([len(tokens) for tokens in inputs], options)
        for own in self._by_length(jobs, options, batch_size):
            length = bucket_length(max(len(job.tokens) for job in own))
            rows = batch_size or self.default_batch_size(length, options)
            streams = self.streams(length, options) if is_long and not batch_size and len(own) >= 8 else 1
            sizes = self._sizes(
                length, min(rows, next_power_of_two(-(-len(own) // streams))), options, is_long
            )
            if 1 < len(own) <= _FEW_DOCUMENTS:  # they would not repay compiling the encoder for more lengths
                sizes = sizes._replace(prefill_length=functools.partial(max, length))
            engines = [
                self.engine(options, sizes, sum(len(job.tokens) for job in own), strategy)
                for _ in range(streams)
            ]
            for job, engine in zip(own, itertools.cycle(engines)):
                engine.add(job)
            _run(engines, progress)
            if (shape := (engines[0].sizes[:3], options.shape)) not in self._compiled:
                self._compiled.add(shape)
                release_freed_memory()  # the compiler's
        return [job.candidates for job in jobs]

    def engine(
        self,
        options: DecodingOptions,
        sizes: EngineSizes,
        tokens: int,
        strategy: type[DecodingStrategy] | None = None,
    ) -> Engine:
        """Returns an engine for options of this shape, which is expected to read about so many tokens."""
        decoder = copy_structure(self._decoder)
        decoder.compute = self._compute_for(sizes.prefill_rows, Lengths(sizes.length, 0), tokens, packed=True)
        return Engine(decoder, self._mesh, options.shape, sizes, self._drafts, strategy)

    def streams(self, length: int, options: DecodingOptions) -> int:
        """Returns how many engines to run side by side."""
        two_fit = 4 * self._search_bytes(length, options) <= self._free_bytes
        return _CPU_STREAMS if self._on_one_cpu and two_fit else 1

    def serving_sizes(self, length: int, options: DecodingOptions, rows: int | None = None) -> EngineSizes:
        """Returns the shapes for jobs that come one by one, of which the batch may hold few or many."""
        sizes = self._sizes(length, rows or self.default_batch_size(length, options), options, True)
        shards = shard_count(self._mesh, "batch")
        smaller = (shards * 4**power for power in range(8))
        return sizes._replace(rows=(*(one for one in smaller if one < sizes.rows[-1]), sizes.rows[-1]))

    def _by_length(self, jobs: list[Job], options: DecodingOptions, rows: int | None) -> Iterator[list[Job]]:
        """Gives far shorter documents a batch of their own, where there are enough of them to repay it.

        Each group stays in its order, since documents of mixed lengths pack best.
        """
        while jobs:
            length = bucket_length(max(len(job.tokens) for job in jobs))
            least = 4 * (rows or self.default_batch_size(length, options))
            bound = length // (2 if len(jobs) > 4 * least else 4)
            shorter = [job for job in jobs if bucket_length(len(job.tokens)) <= bound]
            shorter = shorter if len(shorter) >= least else []
            apart = set(shorter)
            yield [job for job in jobs if job not in apart]
            jobs = shorter

    def _sizes(self, length: int, rows: int, options: DecodingOptions, is_long: bool) -> EngineSizes:
        """Chooses an engine's shapes. Only a long job repays compiling a smaller batch or a smaller cache."""
        shards = shard_count(self._mesh, "batch")
        sizes = [-(-rows // shards)]
        while is_long and sizes[0] // 2 * options.width >= _FEWEST_SEQUENCES:
            sizes.insert(0, sizes[0] // 2)
        # A cache that was compiled before serves a shorter length too.
        most = options.steps + -options.steps % _CAPACITY_GRAIN
        most = min((one for one in self._capacities if most <= one <= 4 * most), default=most)
        self._capacities = self._capacities | {most}
        smaller = (_CAPACITY_GRAIN << power for power in range(8 * is_long))
        capacities = (*(one for one in smaller if 1.25 * one < most), most)
        prefill_rows = 1 if self._compute.on_cpu else min(sizes[0], max(_PREFILL_TOKENS // length, 1))
        return EngineSizes(
            length, tuple(size * shards for size in sizes), capacities, prefill_rows * shards, snug_length
        )

    def scores(
        self,
        examples: Sequence[Example],
        batch_size: int | None = None,
        loss: CrossEntropy = SOFTMAX,
        progress: Callable[[int], object] = int,
    ) -> list[TokenScores]:
        """Scores each example's targets, or its labels if the examples have no targets."""
        results: dict[int, TokenScores] = {}
        batch_size = batch_size or (8 if self._compute.on_cpu else 32) * shard_count(self._mesh, "batch")
        sizes, compute = [len(example.inputs) for example in examples], None
        for indices, rows, length in self._groups(sizes, batch_size):
            chosen = [examples[index] for index in indices]
            counts = [len(example.targets) or len(example.labels) for example in chosen]
            capacity = bucket_length(max(counts))
            lengths = Lengths(length, capacity if len(chosen[0].targets) else 0)
            compute = compute or self._compute_for(rows, lengths, sum(sizes))
            batch = make_batch(_padded([[one] for one in chosen], rows), scored_features(lengths, capacity))
            with jax.set_mesh(self._mesh):
                scores = hosts.collect(
                    score_batch(self._scorer, spread_rows(batch, self._mesh), compute, loss)
                )
            for row, index in enumerate(indices):
                results[index] = TokenScores(*(part[row, : counts[row]] for part in scores))
            progress(len(indices))
        return [results[index] for index in range(len(examples))]

    def _compute_for(self, rows: int, lengths: Lengths, tokens: int, packed: bool = False) -> Compute:
        """Settles the attention of a call that reads `tokens`, by a check at its first batch's shapes."""
        mesh, compute = self._mesh, dataclasses.replace(self._compute, packed=packed)
        name = PLAIN if compute.attention == AUTO and tokens < _LEAST_TUNED_TOKENS else compute.attention
        specs = cost_model(self._scorer.config).attention_specs(lengths, compute, mesh.shape["tensor"])
        names = list_candidates(name, mesh.devices.flat[0].platform, specs)
        chosen = choose_attention(names, specs, rows // shard_count(mesh, "batch"), gradients=False)
        return dataclasses.replace(compute, attention=chosen)

    def _is_long(self, lengths: Sequence[int], options: DecodingOptions) -> bool:
        """Tells whether a call is long.

        Each token, read or written, meets about half the weights in two operations.
        """
        work = self._weights * (sum(lengths) + len(lengths) * options.width * options.steps)
        return work >= (_CPU_LONG_WORK if self._compute.on_cpu else _ACCELERATOR_LONG_WORK * self._mesh.size)

    def default_batch_size(self, length: int, options: DecodingOptions) -> int:
        rows = max(next_power_of_two(_SEQUENCES // options.width + 1) // 2, 1)
        if self._compute.on_cpu:
            each = cost_model(self._scorer.config).cache_bytes(
                length, options.width * options.steps, self._compute
            )
            most = min(max(_CPU_CACHE_BYTES, 2 * self._weights) // each, _CPU_SEQUENCES // options.width, 64)
            rows = max(next_power_of_two(most + 1) // 2, 8)
        # Two batches may run at once, and each copies its cache as that grows.
        while rows > 1 and 4 * rows * self._search_bytes(length, options) > self._free_bytes:
            rows //= 2
        return rows * shard_count(self._mesh, "batch")

    def _groups(self, lengths: Sequence[int], most: int) -> Iterator[Group]:
        """Yields batches of up to `most` rows, the longest first."""
        rows = min(most, next_power_of_two(len(lengths)))
        rows += -rows % shard_count(self._mesh, "batch")
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        for start in range(0, len(order), rows):
            yield Group(order[start : start + rows], rows, bucket_length(lengths[order[start]]))


def _run(engines: list[Engine], progress: Callable[[int], object]) -> None:
    """Runs engines side by side until their jobs are done. `progress` is called in this thread."""
    if len(engines) == 1:
        while len(engines[0]):
            progress(sum(job.done for job in engines[0].advance()))
        return
    with ThreadPoolExecutor(len(engines)) as pool:
        running = {pool.submit(engine.advance): engine for engine in engines}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                engine, ran = running.pop(future), future.result()
                finished = sum(job.done for job in ran)
                if len(engine):
                    running[pool.submit(engine.advance)] = engine
                progress(finished)


def _padded(rows: list[list[Any]], count: int) -> list[list[Any]]:
    return rows + [[]] * (count - len(rows))


def snug_length(length: int) -> int:
    """Rounds a length up twice as finely as `bucket_length`, for the encoder, which pays for each token."""
    return length + -length % max(next_power_of_two(length) // 16, 64)


def bucket_length(length: int) -> int:
    """Rounds a length up: to 64, then multiples of 128, and from 1,024 on four to each doubling."""
    return 64 if length <= 64 else length + -length % max(next_power_of_two(length) // 8, 128)
