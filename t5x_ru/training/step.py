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
from t5x_ru.models.parameters import Parameters, assemble, parameter_shapes, shardings
from t5x_ru.models.transformer import Transformer
from t5x_ru.sharding import sharding_of
from t5x_ru.training.loss import in_chunks, summed_losses
from t5x_ru.training.optimizers import Optimizer, Statistics


class State(NamedTuple):
    """Arrays, or only their shapes and places."""

    parameters: dict[str, Any]
    optimizer: Statistics


class Measures(NamedTuple):
    loss: Float[Array, ""]  # cross-entropy, as a mean over the batch's target tokens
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

    @functools.cached_property
    def shapes(self) -> State:
        parameters = parameter_shapes(self.config, self.mesh)
        return State(parameters, self.optimizer.shapes(parameters, self.mesh))

    def start(self, parameters: Parameters) -> State:
        return State(
            parameters,
            jax.jit(self.optimizer.init, out_shardings=shardings(self.shapes.optimizer))(parameters),
        )

    def step(self, state: State, batch: Batch, step: int, rate: float) -> tuple[State, Measures]:
        """Consumes `state`: its memory becomes that of the result."""
        with jax.set_mesh(self.mesh):
            return self._program(state, batch, step, float(rate))

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The step for batches of these shapes, with no memory taken for the state."""
        with jax.set_mesh(self.mesh):
            return self._program.trace(self.shapes, batch, 1, 1.0)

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
        tokens = jnp.maximum(jnp.count_nonzero(batch.target_segments), 1)
        losses = functools.partial(
            summed_losses,
            vocab_size=self.config.vocab_size,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
        )
        model, to_stored = jax.vjp(
            lambda stored: assemble(self.config, stored).for_training(self.compute), parameters
        )

        @functools.partial(jax.grad, has_aux=True)
        def share(model: Transformer, index: Array | int) -> tuple[Array, Array]:
            part = jax.tree.map(lambda array: array[index], batch)
            states, guesses = model.states(part, self.compute, dropout.fork(index))
            through_head = functools.partial(in_chunks, losses, model.output(), self.mesh)
            objective, loss = through_head(states, part.targets, part.target_segments > 0)
            objective /= tokens
            if guesses is not None and batch.masked is not None:  # the masked LM's mean is added
                labels, masks = part.masked[..., 1], jnp.count_nonzero(batch.masked[..., 1] >= 0)
                objective += through_head(guesses, labels, labels >= 0)[0] / jnp.maximum(masks, 1)
            return objective, loss / tokens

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

    def _step(
        self, state: State, batch: Batch, step: Int[Array, ""], rate: Float[Array, ""]
    ) -> tuple[State, Measures]:
        gradients, loss = self.gradients(state.parameters, batch, self.dropout.fork(step))
        norm = optax.tree.norm(gradients)
        if self.max_gradient_norm:
            gradients = optax.tree.scale(jnp.minimum(self.max_gradient_norm / norm, 1), gradients)
        updated = State(*self.optimizer.update(*state, gradients, rate))
        counts = map(jnp.count_nonzero, (batch.input_segments, batch.target_segments))
        return optax.tree.where(jnp.isfinite(norm), updated, state), Measures(loss, norm, *counts)
