"""Continuous batching: a finished document's place in the batch goes to the next one at once.

Every host runs the same engine on the same jobs, and each of its choices depends only on those and on what
the devices report. So the hosts stay in step.
"""

import collections
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from t5x_ru.data.batch import Example, Lengths, make_batch
from t5x_ru.decoding.interface import DecodingStrategy, DraftDecoder
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.sampling import Samples
from t5x_ru.decoding.search import DecodeState, PauseAt, default_strategy
from t5x_ru.inference import programs
from t5x_ru.inference.drafting import DraftPolicy
from t5x_ru.models.interface import Decoder
from t5x_ru.ops.devices import paced
from t5x_ru.parallel import hosts
from t5x_ru.parallel.sharding import sharding_of
from t5x_ru.text.tokenizers.templates import Tokens

_LOOKAHEAD = 256  # waiting jobs among which one is sought to fill up a packed row
_MOST_ITERATIONS = 64  # between pauses, so that a caller can stop or add jobs


class Generated(NamedTuple):
    tokens: list[int]  # with the end token, if one was reached
    score: float


@dataclasses.dataclass(eq=False)
class Job:
    """A job is one document to summarize. The engine fills in its candidates."""

    tokens: Tokens
    options: DecodingOptions
    seed: int = 0
    candidates: list[Generated] = dataclasses.field(default_factory=list)  # best first; until done, so far
    done: bool = False
    cancelled: bool = False  # `Engine.drop_cancelled` then frees its place


class EngineSizes(NamedTuple):
    """These are all the shapes that an engine may compile."""

    length: int  # the longest document
    rows: Sequence[int]  # the sizes of its batch, ascending; it takes the least that holds its jobs
    capacities: Sequence[int]  # the sizes of the KV cache in steps, ascending; it grows as rows reach them
    prefill_rows: int  # that are encoded at once, and documents that join at once
    prefill_length: Callable[[int], int]  # the length of a packed row, given the tokens in it


class _Prefilled(NamedTuple):
    job: Job
    arrays: Any  # of all the rows that were encoded with it
    row: int
    start: int


class Engine:
    """An engine runs jobs whose options fit one shape. It is used from one thread at a time."""

    def __init__(
        self,
        decoder: Decoder,
        mesh: jax.sharding.Mesh,
        shape: DecodingOptions,
        sizes: EngineSizes,
        drafts: DraftPolicy,
        strategy: type[DecodingStrategy] | None = None,
    ) -> None:
        self._decoder, self._mesh, self._shape, self.sizes = decoder, mesh, shape, sizes
        self._strategy = strategy or default_strategy(shape)
        can_draft = self._strategy is Samples and shape.width == 1 and isinstance(decoder, DraftDecoder)
        self._drafts = drafts if can_draft else None
        self._waiting: collections.deque[Job] = collections.deque()
        self._prefilled: collections.deque[_Prefilled] = collections.deque()
        self._places: list[Job | None] = []
        self._state: DecodeState | None = None
        self._capacity = sizes.capacities[0]

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def __len__(self) -> int:
        """Counts the jobs that are not done."""
        return len(self._waiting) + len(self._prefilled) + sum(job is not None for job in self._places)

    def advance(self, iterations: int = _MOST_ITERATIONS) -> list[Job]:
        """Fills the free places, and runs steps until one is free again. Returns the jobs that it ran."""
        if not len(self):
            return self._clear([])
        with jax.set_mesh(self._mesh):
            self._resize()
            self._fill()
            running = [job for job in self._places if job]
            before = _written(running)
            draft_length = self._drafts.length(len(self._places)) if self._drafts else 0
            wanted = self._spread(np.array([job is not None for job in self._places]))
            limits = PauseAt(iterations, self._capacity, self._fewest(len(running)))
            self._state, report = programs.advance(self._decoder, self._state, wanted, limits, draft_length)
            report = hosts.collect(report)
            self._record(report)
            if self._drafts:
                self._drafts.record(
                    len(self._places), int(report.iterations[0]) * len(running), _written(running) - before
                )
            self._grow_cache(
                max((steps for steps, job in zip(report.steps, self._places, strict=True) if job), default=0)
            )
        return running if len(self) else self._clear(running)

    def _clear(self, ran: list[Job]) -> list[Job]:
        """Frees the batch's memory, as there is nothing to do."""
        self._state, self._places, self._capacity = None, [], self.sizes.capacities[0]
        return ran

    def drop_cancelled(self) -> None:
        self._places = [None if job and job.cancelled else job for job in self._places]
        self._waiting = collections.deque(job for job in self._waiting if not job.cancelled)
        self._prefilled = collections.deque(one for one in self._prefilled if not one.job.cancelled)

    def _size_for(self, jobs: int) -> int:
        return next((rows for rows in self.sizes.rows if rows >= jobs), self.sizes.rows[-1])

    def _fewest(self, running: int) -> int:
        """Returns the live rows at which to pause: to let others in, or to move to a smaller batch."""
        if len(self) > running:
            return max(running - max(len(self._places) // 16, 1), 0)
        return max((rows for rows in self.sizes.rows if rows < running), default=0)

    def _resize(self) -> None:
        size = self._size_for(len(self))
        if size == len(self._places):
            return
        kept = sorted(range(len(self._places)), key=lambda place: self._places[place] is None)[:size]
        if self._state is not None:
            self._state = programs.select_rows(
                self._state, np.array(kept + [0] * (size - len(kept)), np.int32)
            )
        self._places = [self._places[place] for place in kept] + [None] * (size - len(kept))

    def _fill(self) -> None:
        while (free := [place for place, job in enumerate(self._places) if job is None]) and (
            self._prefilled or self._waiting
        ):
            if not self._prefilled:
                self._prefill()
            count = min(len(free), len(self._prefilled), self.sizes.prefill_rows)
            jobs = [self._prefilled[index].job for index in range(count)]
            spare = [len(self._places)] * (self.sizes.prefill_rows - count)
            self._state = paced(self._joined(self._take_documents(count), free[:count] + spare))
            for place, job in zip(free, jobs, strict=False):
                self._places[place] = job

    def _prefill(self) -> None:
        """Encodes the next waiting jobs, in rows that are filled up with the longest that fit."""
        rows: list[list[Job]] = [[] for _ in range(self.sizes.prefill_rows)]
        for row in rows:
            capacity = self.sizes.length
            while self._waiting:
                fitting = (
                    job for job in itertools.islice(self._waiting, _LOOKAHEAD) if len(job.tokens) <= capacity
                )
                job = max(fitting, key=lambda job: len(job.tokens), default=None) if row else self._waiting[0]
                if job is None:
                    break
                self._waiting.remove(job)
                row.append(job)
                capacity -= len(job.tokens)
        length = self.sizes.prefill_length(max(sum(len(job.tokens) for job in row) for row in rows))
        batch = make_batch(
            [[Example(job.tokens, ()) for job in row] for row in rows], Lengths(length, 0).features
        )
        arrays = self._decoder.prefill(*self._spread((batch["inputs"], batch["input_segments"])))
        for number, row in enumerate(rows):
            starts = itertools.accumulate((len(job.tokens) for job in row), initial=0)
            self._prefilled += (
                _Prefilled(job, arrays, number, start) for job, start in zip(row, starts, strict=False)
            )

    def _take_documents(self, count: int) -> programs.Documents:
        """Takes jobs that were encoded together. Copies of the first fill up the program's shape."""
        joining = [self._prefilled.popleft() for _ in range(count)]
        padded = joining + joining[:1] * (self.sizes.prefill_rows - count)
        source = np.full((len(padded), self.sizes.length), -1, np.int32)
        for row, one in zip(source, padded, strict=True):
            row[: len(one.job.tokens)] = one.job.tokens
        spans = programs.Spans(
            *np.array([(one.row, one.start, len(one.job.tokens)) for one in padded], np.int32).T
        )
        seeds = [(one.job.seed, zlib.crc32(np.asarray(one.job.tokens, "<i4").tobytes())) for one in padded]
        return programs.Documents(
            paced(programs.unpack(joining[0].arrays, self._spread(spans), self.sizes.length)),
            *self._spread((source, RowOptions.of([one.job.options for one in padded], seeds, self._shape))),
        )

    def _joined(self, documents: programs.Documents, places: list[int]) -> DecodeState:
        static: dict[str, Any] = {"strategy": self._strategy, "capacity": self._cache_steps()}
        if self._state is None and len(places) == len(self._places):  # they are the whole batch
            return programs.start_rows(self._decoder, documents, **static)
        state = self._state or programs.empty_state(
            self._decoder, documents, **static, rows=len(self._places)
        )
        return programs.join(
            self._decoder, state, self._spread(np.array(places, np.int32)), documents, **static
        )

    def _record(self, report: programs.Report) -> None:
        for place, job in enumerate(self._places):
            if job is None:
                continue
            found = zip(*(part[place] for part in report.found), strict=True)
            job.candidates = [
                Generated(tokens[:length].tolist(), float(score))
                for tokens, length, score in found
                if score > -np.inf
            ][: job.options.num_return_sequences]
            if not report.live[place] or report.steps[place] >= job.options.steps:
                job.done, self._places[place] = True, None

    def _grow_cache(self, steps: int) -> None:
        if steps >= self._capacity and self._state is not None:
            self._capacity = next(capacity for capacity in self.sizes.capacities if capacity > steps)
            self._state = self._state._replace(
                model=self._decoder.extend(self._state.model, self._cache_steps())
            )

    def _cache_steps(self) -> int:
        return self._capacity + (self._drafts.longest + 1 if self._drafts else 0)

    def _spread(self, arrays: Any) -> Any:
        return spread_rows(arrays, self._mesh)


def _written(jobs: list[Job]) -> int:
    return sum(len(job.candidates[0].tokens) for job in jobs if job.candidates)


def spread_rows(arrays: Any, mesh: jax.sharding.Mesh) -> Any:
    return hosts.spread(
        arrays, sharding_of(mesh, "batch"), lambda index: jax.tree.map(lambda part: part[index], arrays)
    )
