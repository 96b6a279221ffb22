"""Turns a request's texts and options into summaries, within the server's limits."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

import prometheus_client as prometheus

from t5x_ru.decoding.options import overruled
from t5x_ru.errors import UserError
from t5x_ru.evaluation.report import marked_spans
from t5x_ru.evaluation.support import DocumentWords, Names
from t5x_ru.inference.summarizer import Prepared, Summarizer
from t5x_ru.serving.batcher import Batcher, ServedJob
from t5x_ru.serving.limits import Refusal, ServerLimits

_CALL_OPTIONS = ("prefix", "max_input_tokens", "seed")
_LONGEST_NAME, _LONGEST_PREFIX = 40, 1000  # characters
_MARKED_CHARACTERS = 200_000  # of a document, within which a summary's words are looked for
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Work(NamedTuple):
    """This is a request that has been accepted."""

    prepared: Prepared
    jobs: list[ServedJob | None]  # None for a blank text
    changed: asyncio.Event


class Service:
    """Only the event loop changes a service's counts. Encoding and decoding texts may run in threads."""

    def __init__(
        self, model: Summarizer, defaults: dict[str, Any], limits: ServerLimits, rows: int | None = None
    ) -> None:
        self._model, self._defaults, self.limits = model, defaults, limits
        self._options = model.prepare([], **defaults).options
        model.runner.require_capacity(limits.input_tokens, self._options, rows or 1)
        self._batcher, self._queued, self.is_warm = (
            Batcher(model.runner, self._options, limits, rows),
            0,
            False,
        )
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        named: Any = functools.partial(dict, namespace="t5x_ru", registry=registry)
        self.responses = prometheus.Counter("responses", "Responses, by status", ["status"], **named())
        self._documents = prometheus.Counter("documents", "Documents, by outcome", ["outcome"], **named())
        self._tokens = prometheus.Counter("tokens", "Tokens read and written", ["side"], **named())
        self._seconds = prometheus.Histogram(
            "request_seconds", "Time to summarize", buckets=_SECONDS, **named()
        )
        queued = prometheus.Gauge("queued_documents", "Documents accepted and not done", **named())
        queued.set_function(lambda: self._queued)

    def warm_up(self) -> None:
        self._batcher.warm_up()
        self.is_warm = True

    def close(self) -> None:
        self._batcher.close()

    @contextlib.asynccontextmanager
    async def accept(
        self, texts: Any, options: dict[str, Any], streamed: bool = False, may_truncate: bool = True
    ) -> AsyncIterator[Work]:
        """Queues a request, or refuses it. Leaving the block frees whatever is not done."""
        if not isinstance(texts, list):
            raise Refusal(400, 'Give "texts", a list of strings.')
        with self._reserved(len(texts)):
            prepared = await asyncio.to_thread(self._prepare, texts, options, streamed)
            if any(prepared.truncated) and not may_truncate:
                raise Refusal(400, f"A text is over the {max(prepared.truncated)} tokens that are read.")
            changed, loop, start = asyncio.Event(), asyncio.get_running_loop(), time.perf_counter()
            seed, notify = (
                (self._defaults | options).get("seed", 0),
                functools.partial(loop.call_soon_threadsafe, changed.set),
            )
            jobs = [
                None if tokens is None else ServedJob(tokens, prepared.options, seed, notify=notify)
                for tokens in prepared.inputs
            ]
            self._batcher.submit(list(filter(None, jobs)))
            try:
                yield Work(prepared, jobs, changed)
                self._seconds.observe(time.perf_counter() - start)
            finally:
                for job in filter(None, jobs):
                    job.cancelled = not job.done
                    self._documents.labels(
                        "done" if job.done else "failed" if job.failed else "abandoned"
                    ).inc()
                    self._tokens.labels("read").inc(len(job.tokens))
                    self._tokens.labels("written").inc(sum(len(one.tokens) for one in job.candidates))

    async def changes(self, work: Work) -> AsyncIterator[None]:
        """Yields whenever a job may have written more, and a last time when all are done."""
        while not all(job.done for job in work.jobs if job):
            yield
            await work.changed.wait()
            work.changed.clear()
            if any(job.failed for job in work.jobs if job):
                raise Refusal(500, "The batch failed; see the server's log.")
        yield

    def texts_so_far(self, work: Work) -> list[str]:
        """Returns what is written of each summary, less its last word while later tokens may change that."""
        found = []
        for text, job in zip(work.prepared.texts, work.jobs, strict=True):
            done = job and job.done  # read first, as the batcher's thread goes on
            written = (
                self._model.saved.vocabulary.decode(job.candidates[0].tokens, text)
                if job and job.candidates
                else ""
            )
            found.append(written if done else written.rpartition(" ")[0].rstrip())
        return found

    def answer(self, work: Work, with_marks: bool = False) -> dict[str, Any]:
        options, texts = work.prepared.options, work.prepared.texts
        found = [
            [self._model.candidate(text, one, options) for one in job.candidates] if job else []
            for text, job in zip(texts, work.jobs, strict=True)
        ]
        summaries = [own[0].text if own else "" for own in found]
        answer: dict[str, Any] = {
            "summaries": summaries,
            "truncated": list(map(bool, work.prepared.truncated)),
            "finished": [not own or own[0].finished for own in found],
        }
        if options.num_return_sequences > 1:
            answer["candidates"] = [[{"text": one.text, "score": one.score} for one in own] for own in found]
        if with_marks:
            answer["marks"] = [
                _marks(text[:_MARKED_CHARACTERS], one) for text, one in zip(texts, summaries, strict=True)
            ]
        return answer

    def require_capacity(self, documents: int = 1) -> None:
        if not self.is_warm or self._queued + documents > self.limits.queue:
            raise Refusal(503, f"The server is {'busy' if self.is_warm else 'warming up'}; try again soon.")

    @contextlib.contextmanager
    def _reserved(self, count: int) -> Iterator[None]:
        if count > self.limits.queue:
            raise Refusal(413, f"A request may have {self.limits.queue} texts; send them in parts.")
        self.require_capacity(count)
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    def _prepare(self, texts: list[str], given: dict[str, Any], streamed: bool) -> Prepared:
        if max(map(len, given), default=0) > _LONGEST_NAME:
            raise UserError("No option has so long a name.")
        options = {
            name: value for name, value in self._defaults.items() if name not in overruled(given)
        } | given
        if isinstance(prefix := given.get("prefix"), str) and len(prefix) > _LONGEST_PREFIX:
            raise UserError(f"A prefix may have {_LONGEST_PREFIX} characters.")
        resolved = self._model.options(
            **{name: value for name, value in options.items() if name not in _CALL_OPTIONS}
        )
        self.limits.check(resolved, self._options, self._model.input_limit(options.get("max_input_tokens")))
        if streamed and (resolved.width > 1 or resolved.regularisers):
            raise UserError("Only one greedy or sampled summary of a text can stream; give num_beams 1.")
        return self._model.prepare(texts, **options)


def _marks(text: str, summary: str) -> list[tuple[str, str]]:
    return marked_spans(summary, DocumentWords(text).judge(summary, Names([text])))
