"""Parameters as checkpoints hold them: one flat dictionary, by dotted name."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from t5x_ru.models.config import ModelConfig
from t5x_ru.models.layers import Frozen
from t5x_ru.models.transformer import Transformer
from t5x_ru.sharding import divisible_axes, sharding_of

Parameters = dict[str, jax.Array]
Shapes = dict[str, jax.ShapeDtypeStruct]

VOCABULARY_TABLES = ("embedding.table", "head.table", "logits_bias")  # their last rows are padding


def is_stacked(name: str) -> bool:
    """Whether the parameter's first axis counts layers."""
    return ".layers." in name


def assemble(config: ModelConfig, parameters: Mapping[str, jax.Array]) -> Transformer:
    """The model that holds these parameters. Nothing is copied."""
    skeleton = _skeleton(config)
    return jax.tree.unflatten(
        jax.tree.structure(skeleton), [parameters[name] for name in _variables(skeleton)]
    )


def parameter_shapes(config: ModelConfig, mesh: jax.sharding.Mesh | None = None) -> Shapes:
    """Each parameter's shape and, given a mesh, its place there. Nothing is allocated."""
    split = divisible_axes(mesh, config.axis_sizes) if mesh else set()
    shapes = {}
    for name, variable in _variables(_skeleton(config)).items():
        axes = [None] * is_stacked(name) + [axis if axis in split else None for axis in variable.axes]
        (value,) = jax.tree.leaves(variable)
        shapes[name] = jax.ShapeDtypeStruct(
            value.shape, value.dtype, sharding=mesh and sharding_of(mesh, *axes)
        )
    return shapes


def trained_names(config: ModelConfig) -> list[str]:
    return [
        name for name, variable in _variables(_skeleton(config)).items() if not isinstance(variable, Frozen)
    ]


def count_parameters(config: ModelConfig) -> int:
    """Those that are trained. Rows that only pad an embedding are left out."""
    padding = (config.padded_vocab_size - config.vocab_size) * config.embed_dim * (2 - config.tie_embeddings)
    shapes = parameter_shapes(config)
    return sum(math.prod(shapes[name].shape) for name in trained_names(config)) - padding


def initialize(config: ModelConfig, seed: int, shapes: Shapes | None = None) -> Parameters:
    """New parameters, made straight into the shards of `shapes`. The values do not depend on the mesh."""

    def create(key: jax.Array) -> Parameters:
        return {name: value[...] for name, value in _variables(Transformer(config, nnx.Rngs(key))).items()}

    return jax.jit(create, out_shardings=shapes and shardings(shapes))(jax.random.key(seed))


def shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


@functools.cache
def _skeleton(config: ModelConfig) -> Transformer:
    return jax.eval_shape(lambda: Transformer(config, nnx.Rngs(0)))


def _variables(model: Transformer) -> dict[str, nnx.Param]:
    paths = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    return {jax.tree_util.keystr(path, simple=True, separator="."): variable for path, variable in paths}
