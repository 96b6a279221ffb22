"""Moves weights between our layout and that of transformers. One map serves both directions."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np

from t5x_ru.errors import UserError
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.interface import Parameters
from t5x_ru.models.parameters import Shapes, is_stacked, parameter_shapes, vocabulary_tables
from t5x_ru.models.weight_map import Tensor, Tensors, Values, WeightMap, same_tensor


def match_tensors(
    tensors: Tensors,
    weights: WeightMap,
    config: ModelConfig,
    model: str,
    remedy: str = "config.json and the weights do not belong together",
) -> Tensors:
    """The tensors under their main names, once each is known to be there, used and of the right shape."""
    expected = tensor_shapes(weights, config)
    found = {
        weights.main_name(name, expected): tensor
        for name, tensor in tensors.items()
        if not weights.is_dead(name)
    }
    for alias, name in weights.aliases.items():
        copy = found.pop(alias, None)
        if copy and found.setdefault(name, copy) is not copy and not same_tensor(found[name], copy):
            raise UserError(
                f"{model}: {alias} differs from {name}, and only one shared embedding is supported."
            )
    found = {name: Tensor(expected[name], "float32", make) for name, make in weights.defaults.items()} | found
    for problem, names in ("lacks", expected.keys() - found), ("has the unused", found.keys() - expected):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{model} {problem} tensor {min(names)}{more}; {remedy}.")
    for name, shape in expected.items():
        if found[name].shape != shape:
            raise UserError(f"{model}: {name} has shape {found[name].shape}, not {shape}; {remedy}.")
    return found


def tensor_shapes(weights: WeightMap, config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the name and shape of every tensor in the model's Hugging Face form."""
    empty = {name: np.broadcast_to(False, shape.shape) for name, shape in parameter_shapes(config).items()}
    return {name: tensor.shape for name, tensor in their_tensors(empty, weights, config)}


def read_parameters(tensors: Tensors, weights: WeightMap, shapes: Shapes) -> Parameters:
    """Reads a tensor at a time, and keeps of it only what this host's devices will hold."""
    parameters: Parameters = {}
    for name, shape in shapes.items():
        places = shape.sharding.addressable_devices_indices_map(shape.shape)
        size = shape.sharding.shard_shape(shape.shape)
        shards = {repr(index): (index, np.zeros(size, np.float32)) for index in places.values()}
        for layer in range((shape.shape[0] if is_stacked(name) else 1) * weights.stores(name)):
            tensor = weights.transpose(name, tensors[weights.names[name].format(layer)].read())
            if name in weights.fused_qkv:
                tensor = np.split(tensor, 3, axis=-1)[weights.fused_qkv[name]]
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
    """Streams our parameters, under the names and in the shapes that transformers gives them."""
    parts: dict[str, dict[int, Values]] = {}
    for name in filter(weights.stores, parameters):
        whole = np.asarray(parameters[name])
        for layer, part in enumerate(whole if is_stacked(name) else [whole]):
            rows = part[: config.vocab_size] if name in vocabulary_tables(config) else part
            theirs, tensor = weights.names[name].format(layer), weights.transpose(name, rows)
            if name not in weights.fused_qkv:
                yield theirs, tensor
                continue
            parts.setdefault(theirs, {})[weights.fused_qkv[name]] = tensor
            if len(own := parts[theirs]) == 3:
                yield theirs, np.concatenate([own.pop(index) for index in range(3)], axis=-1)
