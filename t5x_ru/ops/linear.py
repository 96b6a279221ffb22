"""The interface of a linear layer, and its dense forms. A layer computes in the type of its input."""

import abc

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_ru.ops.compute import Compute
from t5x_ru.ops.matmul import broadcast, contract, contract_few, materialize, project
from t5x_ru.ops.quantization import Quantized, quantize
from t5x_ru.parallel.sharding import Axes


class Linear(nnx.Module, abc.ABC):
    """A linear layer maps the last axis of its input. How it holds its weights is its own matter."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch outer"]: ...

    def for_inference(self, compute: Compute, few_rows: bool) -> "Linear":
        """Returns the same map in the form that runs fastest. That form is never trained or stored.

        Args:
            compute: The type of the arithmetic, and the hardware.
            few_rows: Whether the layer will see a token for each sequence, and not whole documents.
        """
        return self


class Dense(Linear):
    """This is the layer that is trained and stored. Its weights are float32, and name their logical axes."""

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        rngs: nnx.Rngs,
        std: float | None = None,
        biased: bool = True,
    ) -> None:
        """Draws the kernel. With the default `std`, the layer keeps the variance of its input."""
        kernel = (std or shape[0] ** -0.5) * jax.random.normal(rngs.params(), shape, jnp.float32)
        self.kernel = nnx.Param(kernel, axes=axes)
        self.bias = nnx.Param(jnp.zeros(shape[1]), axes=axes[1:]) if biased else None

    @staticmethod
    def joined(parts: list["Dense"], groups: int) -> "Dense":
        """Makes one layer of several that read the same input.

        Their outputs are interleaved in `groups`, so that a mesh splits the whole as it split each.
        """

        def join(*arrays: Array) -> Array:
            grouped = jnp.concatenate([one.reshape(*one.shape[:-1], groups, -1) for one in arrays], axis=-1)
            return jax.lax.collapse(grouped, grouped.ndim - 2)

        return jax.tree.map(join, *parts)

    def __call__(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch outer"]:
        y = project(x, self.kernel[...])
        return y if self.bias is None else y + broadcast(self.bias[...].astype(y.dtype), y.shape)

    def for_inference(self, compute: Compute, few_rows: bool) -> Linear:
        bias = None if self.bias is None else self.bias[...]
        # A GPU's int8 matmul needs the summed axis last, and would transpose the kernel at every step.
        transposed = few_rows if compute.on_cpu else compute.weights == "int8"
        return InferenceDense(self.kernel.get_value(), bias, compute, transposed)


class InferenceDense(Linear):
    """This is a dense layer whose kernel has the type of `compute.weights`.

    With int8, each row of the input is quantized as it comes. Sums are never narrower than the input.
    """

    def __init__(
        self,
        kernel: Float[Array, "inner outer"] | Quantized,
        bias: Float[Array, "outer"] | None,
        compute: Compute,
        transposed: bool,
    ) -> None:
        self.transposed = transposed  # for `contract_few`
        if compute.weights == "int8" and not isinstance(kernel, Quantized):
            kernel = quantize(kernel, 0)
        values, scale = (
            kernel
            if isinstance(kernel, Quantized)
            else (kernel.astype(compute.weights or compute.dtype), None)
        )
        self.kernel, self.scale = nnx.data(values.T if self.transposed else values), nnx.data(scale)
        self.bias = nnx.data(None if bias is None else bias.astype(compute.dtype))

    def __call__(
        self, x: Float[Array, "*batch inner"], result: jnp.dtype | None = None
    ) -> Float[Array, "*batch outer"]:
        result = result or x.dtype
        if self.scale is None:
            y = self._times(x.astype(self.kernel.dtype), result)
        else:
            values, scale = quantize(x, -1)
            y = (self._times(values, jnp.dtype("int32")) * scale * self.scale[0]).astype(result)
        return y if self.bias is None else y + self.bias

    def columns(self, outputs: Int[Array, "*batch"]) -> Float[Array, "*batch inner"]:
        """Returns the weights of these outputs in float32. The kernel must be `transposed`."""
        values = self.kernel.at[outputs].get(mode="promise_in_bounds").astype(jnp.float32)
        return values if self.scale is None else values * self.scale[0, outputs, None]

    def _times(self, x: Array, result: jnp.dtype) -> Array:
        if self.transposed:
            return contract_few(x, self.kernel, result)
        return contract("...i,io->...o", x if x.dtype == result else materialize(x), self.kernel, result)
