"""Moves weights between our layout and that of transformers. One map serves both directions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from jaxtyping import Float

from t5x_ru.errors import UserError
from t5x_ru.hub.tensors import Tensor, Tensors, same_tensor
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import VOCABULARY_TABLES, Parameters, Shapes, is_stacked, parameter_shapes

Values = Float[np.ndarray, "*shape"]


@dataclasses.dataclass(frozen=True)
class WeightMap:
    names: dict[str, str]  # ours to theirs, with {} for the layer
    aliases: dict[str, str]  # other names under which files keep a tensor
    dead: tuple[str, ...] = ()  # tensors that real files hold and no model reads
    defaults: Mapping[str, Callable[[], Values]] = dataclasses.field(
        default_factory=dict
    )  # files may omit these
    optional_prefix: str = ""  # which a model saved without its head lacks


def match_tensors(tensors: Tensors, weights: WeightMap, config: ModelConfig, model: str) -> Tensors:
    """The tensors under their main names, once each is known to be there, used and of the right shape."""
    expected = tensor_shapes(weights, config)
    known = {*expected, *weights.aliases, *weights.dead}
    found = {
        (weights.optional_prefix + name if weights.optional_prefix + name in known else name): tensor
        for name, tensor in tensors.items()
    }
    found = {name: tensor for name, tensor in found.items() if name not in weights.dead}
    for alias, name in weights.aliases.items():
        copy = found.pop(alias, None)
        if copy and found.setdefault(name, copy) is not copy and not same_tensor(found[name], copy):
            raise UserError(
                f"{model}: {alias} differs from {name}, and only one shared embedding is supported."
            )
    found = {name: Tensor(expected[name], "float32", make) for name, make in weights.defaults.items()} | found
    remedy = "config.json and the weights do not belong together"
    for problem, names in ("lacks", expected.keys() - found), ("has the unused", found.keys() - expected):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{model} {problem} tensor {min(names)}{more}; {remedy}.")
    for name, shape in expected.items():
        if found[name].shape != shape:
            raise UserError(f"{model}: {name} has shape {found[name].shape}, not {shape}; {remedy}.")
    return found


def tensor_shapes(weights: WeightMap, config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor in the model's Hugging Face form."""
    empty = {name: np.broadcast_to(0, shape.shape) for name, shape in parameter_shapes(config).items()}
    return {name: tensor.shape for name, tensor in their_tensors(empty, weights, config)}


def read_parameters(tensors: Tensors, weights: WeightMap, config: ModelConfig, shapes: Shapes) -> Parameters:
    """Reads a tensor at a time, and keeps of it only what this host's devices will hold."""
    parameters: Parameters = {}
    for name, shape in shapes.items():
        places = shape.sharding.addressable_devices_indices_map(shape.shape)
        size = shape.sharding.shard_shape(shape.shape)
        shards = {repr(index): (index, np.zeros(size, np.float32)) for index in places.values()}
        for layer in range(shape.shape[0] if is_stacked(name) else 1):
            tensor = _turned(name, tensors[weights.names[name].format(layer)].read())
            for index, shard in shards.values():
                if is_stacked(name):
                    shard[layer] = tensor[index[1:]]
                else:  # a table's padding rows are not in the file, and stay zero
                    shard[: len(tensor[index])] = tensor[index]
        arrays = [jax.device_put(shards[repr(index)][1], device) for device, index in places.items()]
        parameters[name] = jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, arrays)
    return parameters


def their_tensors(
    parameters: Mapping[str, Values | jax.Array], weights: WeightMap, config: ModelConfig
) -> Iterator[tuple[str, Values]]:
    """Views of our parameters, under the names and in the shapes that transformers gives them."""
    for name, value in parameters.items():
        whole = np.asarray(value)
        for layer, part in enumerate(whole if is_stacked(name) else [whole]):
            rows = part[: config.vocab_size] if name in VOCABULARY_TABLES else part
            yield weights.names[name].format(layer), _turned(name, rows)


def _turned(name: str, values: Values) -> Values:
    return values.T if name.endswith((".kernel", "logits_bias")) else values
