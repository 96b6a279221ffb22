"""softmax(queries keys + bias) values over whole rows: at once, a block of queries at a time, or by cuDNN."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.models.layers import MASKED
from t5x_ru.models.positions import RelativeBias, by_pair
from t5x_ru.models.products import contract, materialize
from t5x_ru.models.transformer_config import MOST_PAIRS, QUERY_BLOCK

_CODE_BITS, _CODE_SIZE = 15, 64.0

Heads = Float[Array, "batch heads length head_dim"]
Visible = Bool[Array, "batch #query key"]
Bias = Float[Array, "heads #query key"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """What whole rows attend to: the keys of their own example, and only earlier ones if `causal`."""

    query_segments: Int[Array, "batch query"]
    key_segments: Int[Array, "batch key"]
    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    kernel: str = dataclasses.field(default="xla", metadata={"static": True})
    bias: Bias | None = None
    by_offset: Float[Array, "heads offsets"] | None = None  # in its place, for rows that go in blocks

    def biased(self, table: RelativeBias | None) -> "View":
        """Call it outside a loop over layers, and they share the work."""
        if table is None:
            return self
        by_offset = table.by_offset(length := self.key_segments.shape[1])
        if self._in_blocks:
            return dataclasses.replace(self, by_offset=by_offset)
        return dataclasses.replace(self, bias=by_pair(by_offset, length, length))

    def attend(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        if self._fused:
            return attend_fused(queries, keys, values, self)
        if self._in_blocks:
            return self._attend_in_blocks(queries, keys, values)
        return _attend(queries, keys, values, self._visible(self.query_segments, 0), self.bias)

    @property
    def _fused(self) -> bool:
        """cuDNN gives no gradient for a bias with an odd length."""
        lengths = self.query_segments.shape[1], self.key_segments.shape[1]
        return self.kernel == "cudnn" and all(
            length % 2 == 0 and length >> _CODE_BITS == 0 for length in lengths
        )

    @property
    def _in_blocks(self) -> bool:
        return not self._fused and self.query_segments.shape[1] * self.key_segments.shape[1] > MOST_PAIRS

    def _visible(self, segments: Int[Array, "batch query"], first: Array | int) -> Visible:
        visible = segments[:, :, None] == self.key_segments[:, None, :]
        if self.causal:
            visible &= first + jnp.arange(visible.shape[1])[:, None] >= jnp.arange(visible.shape[2])
        return visible

    def _attend_in_blocks(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        """Memory is linear in the length: the backward pass makes each block's weights again."""
        length, extra = queries.shape[2], -queries.shape[2] % QUERY_BLOCK
        queries = jnp.pad(queries, ((0, 0), (0, 0), (0, extra), (0, 0)))
        segments = jnp.pad(self.query_segments, ((0, 0), (0, extra)))

        @jax.checkpoint
        def block(first: Int[Array, ""]) -> Heads:
            own = jax.lax.dynamic_slice_in_dim(queries, first, QUERY_BLOCK, axis=2)
            # Or JAX would see that masks and biases are the same in every layer, and keep all the blocks.
            first, own = jax.lax.optimization_barrier((first, own))
            visible = self._visible(jax.lax.dynamic_slice_in_dim(segments, first, QUERY_BLOCK, axis=1), first)
            bias = None
            if self.by_offset is not None:
                offsets = jnp.pad(self.by_offset, ((0, 0), (extra, 0)))
                start = length + extra - QUERY_BLOCK - first
                offsets = jax.lax.dynamic_slice_in_dim(offsets, start, QUERY_BLOCK + length, axis=1)
                bias = by_pair(offsets, QUERY_BLOCK, length)
            return _attend(own, keys, values, visible, bias)

        blocks = jax.lax.map(block, jnp.arange(0, length, QUERY_BLOCK))
        return jax.lax.collapse(jnp.moveaxis(blocks, 0, 2), 2, 4)[:, :, :length]


def kernel_for(asked: str, head_dim: int) -> str:
    """With the codes of `attend_fused`, wider heads are more than cuDNN takes."""
    return asked if head_dim % 8 == 0 and head_dim + _CODE_BITS < 128 else "xla"


def weights_of(
    logits: Float[Array, "batch heads query key"], visible: Visible, bias: Bias | None
) -> Float[Array, "batch heads query key"]:
    return jax.nn.softmax((logits if bias is None else logits + bias) + ~visible[:, None] * MASKED)


def attend_fused(
    queries: Heads, keys: Heads, values: Heads, view: View, implementation: Any = "cudnn"
) -> Heads:
    """cuDNN would merge a mask into the bias, and then give that no gradient. So there is no mask.

    Queries and keys instead carry their example's number, as further dimensions of plus or minus
    a large size. Their product adds 0 to the logits within an example, and at most -8192 to the rest.
    """

    def coded(heads: Heads, segments: Int[Array, "batch length"], last: int) -> Array:
        signs = 2 * (segments[..., None] >> jnp.arange(_CODE_BITS) & 1) - 1
        code = _CODE_SIZE * jnp.concatenate([signs, jnp.full_like(signs[..., :1], last)], axis=-1)
        code = jnp.broadcast_to(code[:, None], (*heads.shape[:3], _CODE_BITS + 1))
        return jnp.concatenate([heads, code.astype(heads.dtype)], axis=-1).swapaxes(1, 2)

    found = jax.nn.dot_product_attention(
        coded(queries, view.query_segments, 1),
        coded(keys, view.key_segments, -_CODE_BITS),
        coded(values, view.key_segments, 0),
        None if view.bias is None else view.bias[None].astype(queries.dtype),
        scale=1.0,
        is_causal=view.causal,
        implementation=implementation,
    )
    return found[..., : values.shape[-1]].swapaxes(1, 2)


@jax.custom_vjp
def _attend(queries: Heads, keys: Heads, values: Heads, visible: Visible, bias: Bias | None) -> Heads:
    """The softmax is in float32. Of all that has a value for each pair, only its result is kept."""
    return _forward(queries, keys, values, visible, bias)[0]


def _forward(
    queries: Heads, keys: Heads, values: Heads, visible: Visible, bias: Bias | None
) -> tuple[Heads, tuple]:
    logits = contract("bhtd,bhsd->bhts", queries, keys, jnp.dtype("float32"))
    weights = weights_of(logits, visible, bias).astype(values.dtype)
    found = contract("bhts,bhsd->bhtd", weights, values)
    return found, (queries, keys, values, weights, found, None if bias is None else ())


def _backward(kept: tuple, gradient: Heads) -> tuple[Heads, Heads, Heads, None, Bias | None]:
    """Dao et al., arXiv 2205.14135, appendix B.2. Hidden pairs weigh 0, so no mask is needed."""
    queries, keys, values, weights, found, biased = kept
    wide = jnp.dtype("float32")
    mean = materialize(gradient.astype(wide) * found.astype(wide)).sum(-1, keepdims=True)
    of_logits = weights * (contract("bhtd,bhsd->bhts", gradient, values, wide) - mean)
    of_bias = (
        None if biased is None else of_logits[0] if len(of_logits) == 1 else materialize(of_logits).sum(0)
    )
    of_logits = of_logits.astype(queries.dtype)
    return (
        contract("bhts,bhsd->bhtd", of_logits, keys),
        contract("bhts,bhtd->bhsd", of_logits, queries),
        contract("bhts,bhtd->bhsd", weights, gradient),
        None,
        of_bias,
    )


_attend.defvjp(_forward, _backward)
