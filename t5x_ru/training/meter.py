"""Sums up the steps between two log lines, without keeping the device waiting."""

import collections
import logging
import math
import time

import jax

from t5x_ru.errors import SharedError
from t5x_ru.training.step import Measures

log = logging.getLogger(__name__)

_MOST_FAILURES = 10


class Meter:
    def __init__(self, done: int) -> None:
        self._step = done  # the last that has been read
        self.status = ""  # of the last reading, for the progress bar
        self._running: collections.deque[Measures] = collections.deque()
        self._failures = 0  # steps in a row whose gradient was not finite
        self.restart()

    @property
    def failing(self) -> bool:
        """Whether the last step read had a gradient that was not finite."""
        return self._failures > 0

    def restart(self) -> None:
        self._finished: list[Measures] = []
        self._start = time.perf_counter()

    def add(self, measures: Measures) -> None:
        """Waits only for the step before this one, so the device always has its next step in hand."""
        self._running.append(measures)
        self._collect(leave=1)

    def read(self) -> dict[str, float]:
        """The means since `restart`. The loss is per target token, without any skipped steps."""
        self._collect(leave=0)
        seconds = time.perf_counter() - self._start
        sound = [step for step in self._finished if math.isfinite(step.gradient_norm)]
        targets = sum(int(step.target_tokens) for step in sound)
        loss = (
            sum(float(step.loss) * int(step.target_tokens) for step in sound) / targets if sound else math.nan
        )
        speed = sum(int(step.input_tokens) + int(step.target_tokens) for step in self._finished) / seconds
        self.status = f"loss {loss:.3f}, {speed:,.0f} tokens/s"
        if skipped := len(self._finished) - len(sound):
            log.warning("%d steps were skipped, as their gradient was not finite.", skipped)
        return {
            "loss": loss,
            "gradient_norm": sum(float(step.gradient_norm) for step in sound) / len(sound)
            if sound
            else math.nan,
            "tokens_per_second": speed,
        }

    def _collect(self, leave: int) -> None:
        while len(self._running) > leave:
            step = jax.device_get(self._running.popleft())
            self._finished.append(step)
            self._step += 1
            self._failures = 0 if math.isfinite(step.gradient_norm) else self._failures + 1
            if self._failures == _MOST_FAILURES:
                raise SharedError(
                    f"Training has diverged at step {self._step - _MOST_FAILURES + 1}: {_MOST_FAILURES} "
                    "gradients in a row were not finite, and none was applied. The checkpoints are kept; "
                    "lower LEARNING_RATE, or set SKIP_BATCHES."
                )
