"""One training step, as one compiled program."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from t5x_ru.data.batch import Batch
from t5x_ru.models.config import Compute, ModelConfig
from t5x_ru.models.dropout import NO_DROPOUT, Dropout
from t5x_ru.models.interface import Network, Prediction
from t5x_ru.models.parameters import Parameters, assemble, parameter_shapes, shardings
from t5x_ru.sharding import sharding_of
from t5x_ru.training.loss import Sums, in_chunks, summed_losses
from t5x_ru.training.optimizers import Optimizer, Statistics


class State(NamedTuple):
    """Arrays, or only their shapes and places."""

    parameters: dict[str, Any]
    optimizer: Statistics


class Measures(NamedTuple):
    loss: Float[Array, ""]  # a mean over the batch's target tokens, or without those over its labels
    gradient_norm: Float[Array, ""]  # before clipping; the update is left out if it is not finite
    input_tokens: Int[Array, ""]
    target_tokens: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """All that shapes the step. Batches have a leading axis of microbatches."""

    config: ModelConfig
    mesh: jax.sharding.Mesh
    compute: Compute
    optimizer: Optimizer
    dropout: Dropout = NO_DROPOUT
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    max_gradient_norm: float = 0.0  # 0 for no clipping
    entmax_alpha: float = 1.0

    @functools.cached_property
    def shapes(self) -> State:
        parameters = parameter_shapes(self.config, self.mesh)
        return State(parameters, self.optimizer.shapes(parameters, self.mesh))

    def start(self, parameters: Parameters) -> State:
        return State(
            parameters,
            jax.jit(self.optimizer.init, out_shardings=shardings(self.shapes.optimizer))(parameters),
        )

    def step(
        self, state: State, batch: Batch, step: int, rate: float, encoder_rate: float | None = None
    ) -> tuple[State, Measures]:
        """Consumes `state`: its memory becomes that of the result."""
        with jax.set_mesh(self.mesh):
            return self._program(
                state, batch, step, float(rate), float(rate if encoder_rate is None else encoder_rate)
            )

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The step for batches of these shapes, with no memory taken for the state."""
        with jax.set_mesh(self.mesh):
            return self._program.trace(self.shapes, batch, 1, 1.0, 1.0)

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        with jax.set_mesh(self.mesh):
            return self.trace(batch).lower().compile()

    @functools.cached_property
    def _program(self) -> jax.stages.Wrapped:
        return jax.jit(
            self._step, donate_argnums=0, out_shardings=(shardings(self.shapes), sharding_of(self.mesh))
        )

    def gradients(
        self, parameters: Parameters, batch: Batch, dropout: Dropout = NO_DROPOUT
    ) -> tuple[Parameters, Float[Array, ""]]:
        """The objective's gradient, and the loss. Target tokens weigh the same in every microbatch."""
        counts = [jnp.maximum(counted.sum(), 1) for counted in batch.counted()]
        model, to_stored = jax.vjp(
            lambda stored: assemble(self.config, stored).for_training(self.compute), parameters
        )

        @functools.partial(jax.grad, has_aux=True)
        def share(model: Network, index: Array | int) -> tuple[Array, Array]:
            part = jax.tree.map(lambda array: array[index], batch)
            predictions = model.predict(part, self.compute, dropout.fork(index))
            means = [
                jnp.stack(self._losses(one)) / count for one, count in zip(predictions, counts, strict=True)
            ]
            return jnp.stack(means)[:, 0].sum(), means[0][1]

        if len(batch.inputs) == 1:
            gradients, loss = share(model, 0)
        else:
            gradients, loss = jax.lax.fori_loop(
                0,
                len(batch.inputs),
                lambda index, sums: jax.tree.map(jnp.add, sums, share(model, index)),
                (jax.tree.map(jnp.zeros_like, model), jnp.float32(0)),
            )
        return to_stored(gradients)[0], loss

    def _losses(self, prediction: Prediction) -> Sums:
        losses = functools.partial(
            summed_losses,
            vocab_size=prediction.head.size,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            alpha=self.entmax_alpha,
        )
        objective, loss = in_chunks(losses, prediction, self.mesh)
        if prediction.penalties is not None:
            objective += jnp.sum(prediction.penalties, where=prediction.counted)
        return objective, loss

    def _step(
        self, state: State, batch: Batch, step: Int[Array, ""], *rates: Float[Array, ""]
    ) -> tuple[State, Measures]:
        gradients, loss = self.gradients(state.parameters, batch, self.dropout.fork(step))
        norm = optax.tree.norm(gradients)
        if self.max_gradient_norm:
            gradients = optax.tree.scale(jnp.minimum(self.max_gradient_norm / norm, 1), gradients)
        updated = State(*self.optimizer.update(*state, gradients, *rates))
        counts = jnp.count_nonzero(batch.input_segments), batch.counted()[0].sum()
        return optax.tree.where(jnp.isfinite(norm), updated, state), Measures(loss, norm, *counts)
