import numpy as np
import pytest
import scipy.stats

from t5x_ru.evaluation.bootstrap import compare, mean_of


def test_an_interval_is_near_the_normal_one():
    values = np.random.default_rng(0).random(400)
    expected = scipy.stats.norm.interval(0.95, 100 * values.mean(), 100 * scipy.stats.sem(values))
    assert mean_of(values).interval == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize("gain", [0, 0.001, 0.002, 0.01])
def test_a_comparison_is_paired_as_a_t_test_is(gain):
    random = np.random.default_rng(1)
    second = random.random(300)
    first = second + gain + random.normal(0, 0.02, 300)
    found, expected = compare(mean_of(first), mean_of(second)), scipy.stats.ttest_rel(first, second)
    assert found["p_value"] == pytest.approx(expected.pvalue, abs=0.04)
    assert found["interval"] == pytest.approx(100 * np.array(expected.confidence_interval()), abs=0.03)


def test_a_system_does_not_differ_from_itself():
    tally = mean_of([0.1, 0.5, 0.7])
    assert compare(tally, tally) == {"difference": 0, "interval": [0, 0], "p_value": 1}
