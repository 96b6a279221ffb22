import math

import optax
import pytest

from t5x_ru.training.schedules import Schedule

WARMUP = optax.linear_schedule(0, 0.5, 10)
REFERENCES = {
    "constant": WARMUP,
    "linear": optax.join_schedules([WARMUP, optax.linear_schedule(0.5, 0.05, 90)], [10]),
    "cosine": optax.warmup_cosine_decay_schedule(0, 0.5, 10, 100, 0.05),
    "inverse_sqrt": lambda step: 0.5 * min(step / 10, math.sqrt(10 / step)),
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_rates_through_warm_up_decay_and_beyond(kind):
    schedule = Schedule(kind, 0.5, 10, 100, 0.1)
    for step in range(1, 130):
        assert schedule(step) == pytest.approx(float(REFERENCES[kind](step)), abs=1e-6)


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_single_step_without_warm_up_still_moves(kind):
    assert Schedule(kind, 0.5, 0, 1, 0.1)(1) > 0
