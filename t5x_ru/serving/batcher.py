"""Runs the jobs of all requests in shared batches, on threads of its own."""

import collections
import dataclasses
import queue
import threading
from collections.abc import Callable

from t5x_ru.decoding.options import OPTION_NAMES, DecodingOptions
from t5x_ru.inference.engine import Engine, Job
from t5x_ru.inference.runner import Runner, bucket_length
from t5x_ru.serving.access import log_failure
from t5x_ru.serving.limits import Refusal, ServerLimits

_ITERATIONS = 4  # between pauses, at which new jobs join and streams get their text
_MOST_BATCHES = 2  # that a worker has in memory at once
_EXPECTED_TOKENS = 10**9  # a server runs long enough to repay checking the attention kernels


@dataclasses.dataclass(eq=False)
class ServedJob(Job):
    """A served job tells its request of each change, from the batcher's thread."""

    notify: Callable[[], object] = lambda: None
    failed: bool = False


class Batcher:
    """A batcher deals jobs out to its workers, and bounds the kinds of search that they compile."""

    def __init__(
        self, runner: Runner, defaults: DecodingOptions, limits: ServerLimits, rows: int | None
    ) -> None:
        self._runner, self._defaults, self._limits, self._rows = runner, defaults, limits, rows
        self._length = bucket_length(limits.input_tokens)
        self._shapes = {self._shape_of(defaults)}
        self._workers = [_Worker(self._engine) for _ in range(runner.streams(self._length, defaults))]

    def submit(self, jobs: list[ServedJob]) -> None:
        """Queues jobs that have the same options. It is called from one thread."""
        if not jobs:
            return
        if (shape := self._shape_of(jobs[0].options)) not in self._shapes:
            if len(self._shapes) >= self._limits.kinds:
                own = self._shape_of(self._defaults)
                names = [name for name in OPTION_NAMES if getattr(shape, name) != getattr(own, name)]
                raise Refusal(
                    400,
                    f"This server has compiled its {self._limits.kinds} kinds of search (--limit-kinds), and "
                    f"these options need another; leave out {', '.join(names)}.",
                )
            self._runner.require_capacity(self._length, shape)
            self._shapes.add(shape)
        for job in jobs:
            min(self._workers, key=len).add(shape, job)

    def warm_up(self) -> None:
        """Compiles the encoder for each length, and the default search for each size of batch."""
        engine = self._engine(self._shape_of(self._defaults))
        options, sizes = dataclasses.replace(self._defaults, max_new_tokens=2), engine.sizes
        lengths = {sizes.prefill_length(length): length for length in range(1, self._limits.input_tokens + 1)}
        for count, length in [
            *((1, length) for length in lengths.values()),
            *((rows, 1) for rows in sizes.rows),
        ]:
            for _ in range(count):
                engine.add(Job([options.eos_token_id[0]] * length, options))
            while len(engine):
                engine.advance()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _shape_of(self, options: DecodingOptions) -> DecodingOptions:
        """Returns a shape that has room for the longest summary allowed, so that all lengths share it."""
        return dataclasses.replace(options, max_new_tokens=self._limits.new_tokens).shape

    def _engine(self, shape: DecodingOptions) -> Engine:
        longest = dataclasses.replace(shape, max_new_tokens=self._limits.new_tokens)
        return self._runner.engine(
            shape, self._runner.serving_sizes(self._length, longest, self._rows), _EXPECTED_TOKENS
        )


class _Worker:
    """A worker has an engine for each shape, and gives each a turn."""

    def __init__(self, make_engine: Callable[[DecodingOptions], Engine]) -> None:
        self._make_engine = make_engine
        self._arrivals: queue.SimpleQueue[tuple[DecodingOptions, ServedJob] | None] = queue.SimpleQueue()
        self._waiting: collections.deque[tuple[DecodingOptions, ServedJob]] = collections.deque()
        self._jobs: dict[ServedJob, DecodingOptions] = {}
        self._engines: dict[DecodingOptions, Engine] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._jobs) + len(self._waiting) + self._arrivals.qsize()

    def add(self, shape: DecodingOptions, job: ServedJob) -> None:
        self._arrivals.put((shape, job))

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not (self._jobs or self._waiting) or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                self._waiting.append(arrival)
            new, running = [], set(self._jobs.values())
            # Jobs start in the order that they came in, so a kind that must wait is never passed over.
            while self._waiting and len(running | {self._waiting[0][0]}) <= _MOST_BATCHES:
                new.append(arrival := self._waiting.popleft())
                self._jobs[arrival[1]] = arrival[0]
                running.add(arrival[0])
            for shape in running:
                self._take_turn(shape, [job for own, job in new if own == shape])

    def _take_turn(self, shape: DecodingOptions, new: list[ServedJob]) -> None:
        own = [job for job, its in self._jobs.items() if its == shape]
        cancelled = [job for job in own if job.cancelled]
        try:
            if shape not in self._engines:
                self._engines[shape] = self._make_engine(shape)
            engine = self._engines[shape]
            for job in new:
                engine.add(job)
            engine.drop_cancelled()
            changed = set(engine.advance(_ITERATIONS))
        except Exception as error:  # such as a lack of memory; other shapes and later jobs go on
            log_failure(f"A batch of {len(own)} documents", error)
            self._engines.pop(shape, None)
            changed = set(own)
            for job in own:
                job.failed = True
        for job in own:
            if job.done or job.failed or job in cancelled:
                del self._jobs[job]
            if job in changed:
                job.notify()
