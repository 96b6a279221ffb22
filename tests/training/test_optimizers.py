import jax
import numpy as np
import optax
import pytest

from t5x_ru.models.parameters import VOCABULARY_TABLES, initialize, is_stacked
from t5x_ru.training.optimizers import Optimizer

import tiny

RATE = 0.01
# Wide enough for Adafactor to factor, and with 56 rows of padding in each table.
CONFIG = tiny.config(embed_dim=128, mlp_dim=256, vocab_size=200, **tiny.V1_1)
REFERENCES = {
    "adafactor": optax.adafactor(RATE),
    "adamw": optax.adam(RATE),
    "adamw_rms": optax.chain(optax.scale_by_adam(), optax.scale_by_param_block_rms(), optax.scale(-RATE)),
}


def separate(parameters):
    """Each layer's matrices on their own, and the tables without their padding."""
    return {
        (name, layer): np.asarray(part[: CONFIG.vocab_size] if name in VOCABULARY_TABLES else part)
        for name, whole in parameters.items()
        for layer, part in enumerate(whole if is_stacked(name) else [whole])
    }


@pytest.mark.parametrize("name", REFERENCES)
def test_stacked_layers_move_as_separate_matrices_do_in_optax(name):
    random = np.random.default_rng(0)
    ours, reference = Optimizer(name, CONFIG), REFERENCES[name]
    parameters = initialize(CONFIG, 0)
    expected = separate(parameters)
    statistics, reference_state = ours.init(parameters), reference.init(expected)
    update, reference_update = jax.jit(ours.update), jax.jit(reference.update)
    for _ in range(5):
        # Rows and layers of unlike scale, so that statistics shared between them would show.
        gradients = {
            key: np.float32(random.normal(size=value.shape) * random.lognormal(size=(*value.shape[:-1], 1)))
            * np.float32(np.asarray(value) != 0)
            for key, value in parameters.items()
        }
        parameters, statistics = update(parameters, statistics, gradients, RATE)
        updates, reference_state = reference_update(separate(gradients), reference_state, expected)
        expected = optax.apply_updates(expected, updates)
    for key, value in separate(parameters).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-6, rtol=1e-5, err_msg=str(key))
    assert not np.any(parameters["embedding.table"][CONFIG.vocab_size :])
