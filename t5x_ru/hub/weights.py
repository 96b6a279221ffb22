"""Moves weights between our layout and that of transformers. One map serves both directions."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from t5x_ru.errors import UserError
from t5x_ru.hub.tensors import Tensors, same_tensor
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import VOCABULARY_TABLES, Parameters, Shapes, is_stacked, parameter_shapes


@dataclasses.dataclass(frozen=True)
class WeightMap:
    names: dict[str, str]  # ours to theirs, with {} for the layer
    aliases: dict[str, str]  # other names under which files keep a tensor
    dead: tuple[str, ...] = ()  # tensors that real files hold and no model reads


def match_tensors(tensors: Tensors, weights: WeightMap, config: ModelConfig, model: str) -> Tensors:
    """The tensors under their main names, once each is known to be there, used and of the right shape."""
    found = {name: tensor for name, tensor in tensors.items() if name not in weights.dead}
    for alias, name in weights.aliases.items():
        copy = found.pop(alias, None)
        if copy and found.setdefault(name, copy) is not copy and not same_tensor(found[name], copy):
            raise UserError(
                f"{model}: {alias} differs from {name}, and only one shared embedding is supported."
            )
    expected = tensor_shapes(weights, config)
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
    return {
        theirs: part.shape
        for name, shape in parameter_shapes(config).items()
        for theirs, part in _unstacked(name, np.broadcast_to(0, shape.shape), weights, config)
    }


def read_parameters(tensors: Tensors, weights: WeightMap, config: ModelConfig, shapes: Shapes) -> Parameters:
    """Fills one parameter at a time and sends it to its shards."""
    parameters = {}
    for name, shape in shapes.items():
        whole = np.zeros(shape.shape, np.float32)
        for theirs, part in _unstacked(name, whole, weights, config):
            part[...] = tensors[theirs].read()
        parameters[name] = jax.device_put(whole, shape.sharding)
    return parameters


def write_tensors(
    parameters: Parameters, weights: WeightMap, config: ModelConfig
) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in parameters.items():
        for theirs, part in _unstacked(name, np.asarray(value), weights, config):
            yield theirs, np.ascontiguousarray(part)


def _unstacked(
    name: str, whole: np.ndarray, weights: WeightMap, config: ModelConfig
) -> Iterator[tuple[str, np.ndarray]]:
    """Views of one of our parameters, under the names and in the shapes that transformers gives them."""
    for layer, part in enumerate(whole if is_stacked(name) else [whole]):
        if name in VOCABULARY_TABLES:
            part = part[: config.vocab_size]
        yield weights.names[name].format(layer), part.T if name.endswith(".kernel") else part
