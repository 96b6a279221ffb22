"""A model's parameters, each of which is read only when it is asked for, and is not kept."""

from collections.abc import Iterator, Mapping

import jax

from t5x_ru.checkpoints.saved_model import SavedModel
from t5x_ru.models.parameters import parameter_shapes
from t5x_ru.parallel.sharding import host_mesh


class LazyParameters(Mapping[str, jax.Array]):
    def __init__(self, saved: SavedModel) -> None:
        self._read, self._shapes = saved.read_parameters, parameter_shapes(saved.config, host_mesh())

    def __getitem__(self, name: str) -> jax.Array:
        return self._read({name: self._shapes[name]})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
