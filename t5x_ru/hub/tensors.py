"""The weight files of a Hugging Face folder, read a tensor at a time and written a shard at a time."""

import functools
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import safetensors
import safetensors.numpy

from t5x_ru.errors import UserError
from t5x_ru.storage import read_json, write_json

# Each: a single file, an index of shards, the shards.
SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
PYTORCH_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin")
SHARD_BYTES = 5 * 10**9
_TYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]  # as float32


Tensors = Mapping[str, Tensor]


def has_weights(folder: Path, files: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in files[:2])


def open_tensors(folder: Path) -> Tensors:
    for files, reader in (SAFETENSORS_FILES, _safetensors), (PYTORCH_FILES, _pytorch):
        if has_weights(folder, files):
            return {name: tensor for path in _paths(folder, *files[:2]) for name, tensor in reader(path)}
    raise UserError(f"{folder} has neither {SAFETENSORS_FILES[0]} nor {PYTORCH_FILES[0]}; add the weights.")


def same_tensor(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and np.array_equal(first.read(), second.read())


def write_tensors(folder: Path, tensors: Mapping[str, np.ndarray], dtype: str, shard_bytes: int) -> None:
    """One safetensors file, or several of at most `shard_bytes` (or one larger tensor) with their index."""
    shards: list[list[str]] = []
    sizes, room = {name: tensor.size * np.dtype(dtype).itemsize for name, tensor in tensors.items()}, 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SAFETENSORS_FILES[0]
        )
        arrays = {name: np.ascontiguousarray(tensors[name], dtype) for name in names}
        safetensors.numpy.save_file(arrays, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(
            folder / SAFETENSORS_FILES[1],
            {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files},
        )


def _paths(folder: Path, single: str, index: str) -> list[Path]:
    if (folder / single).is_file():
        return [folder / single]
    paths = sorted(
        {folder / Path(name).name for name in read_json(folder / index).get("weight_map", {}).values()}
    )
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"{missing[0]} is listed in {index} and does not exist; fetch the model again.")
    return paths


def _safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    def read(name: str) -> np.ndarray:
        # Opened anew each time, so that the pages already read do not stay mapped.
        with safetensors.safe_open(path, "np") as file:
            if (kind := file.get_slice(name).get_dtype()) not in _TYPES:
                raise _quantized(path, name, kind)
            return file.get_tensor(name).astype(np.float32, copy=False)

    try:
        with safetensors.safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118 (not a dictionary)
                shape, kind = file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()
                yield name, Tensor(tuple(shape), _TYPES.get(kind, "float32"), functools.partial(read, name))
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is cut off or damaged ({error}); fetch it again.") from None


def _pytorch(path: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        import torch
    except ImportError:
        raise UserError(
            f"Reading {path.name} takes PyTorch; run `pip install torch` beside t5x_ru."
        ) from None

    def read(name: str, tensor: Any) -> np.ndarray:
        if not tensor.is_floating_point():
            raise _quantized(path, name, tensor.dtype)
        return tensor.detach().float().numpy()

    try:
        # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError):
        state = None
    if not isinstance(state, dict) or not all(torch.is_tensor(value) for value in state.values()):
        raise UserError(
            f"{path} is cut off, or holds more than weights and is not safe to open; fetch it again."
        )
    for name, tensor in state.items():
        kind = {torch.float16: "float16", torch.bfloat16: "bfloat16"}.get(tensor.dtype, "float32")
        yield name, Tensor(tuple(tensor.shape), kind, functools.partial(read, name, tensor))


def _quantized(path: Path, name: str, kind: object) -> UserError:
    return UserError(f"{path} holds {name} as {kind}; give a model that is not quantized.")
