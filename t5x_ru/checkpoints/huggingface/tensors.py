"""The weight files of a Hugging Face folder, read and written a tensor at a time."""

import functools
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.serialization
import flax.traverse_util
import google_crc32c
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import safetensors

from t5x_ru.checkpoints.huggingface.weight_files import (
    SAFETENSORS_FILES,
    WeightFiles,
    choose_format,
    needs_torch,
)
from t5x_ru.errors import UserError
from t5x_ru.io.storage import read_json, write_json
from t5x_ru.models.weight_map import Tensor, Tensors

SHARD_BYTES = 5 * 10**9
_TYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CHECKSUMS = "t5x_ru.crc32c"  # a key of a safetensors file's metadata: a JSON object, by tensor
_LFS_POINTER = b"version https://git-lfs"


NamedTensors = Iterator[tuple[str, Tensor]]


def open_tensors(folder: Path) -> Tensors:
    """Returns a folder's tensors under the names, and in the layout, of transformers' PyTorch models."""
    files = choose_format([path.name for path in folder.iterdir() if path.is_file()], str(folder))
    return {name: tensor for path in _paths(folder, files) for name, tensor in open_file(path).items()}


def open_file(path: Path) -> Tensors:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` there.")
    reader = {".safetensors": _safetensors, ".bin": _pytorch, ".msgpack": _msgpack}[path.suffix]
    if not (tensors := dict(reader(path))):
        raise _damaged(path, "it holds no tensors")
    return tensors


def write_tensors(
    folder: Path,
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Iterable[tuple[str, np.ndarray]],
    dtype: str,
    shard_bytes: int,
) -> None:
    """Writes one safetensors file, or several of at most `shard_bytes` (or one larger tensor) with an index.

    The library would take a whole file's tensors at once. Here each is written as it comes, in any order.
    Each file's metadata holds the checksums of its tensors.
    """
    shards: list[dict[str, Any]] = []
    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in shapes.items()}
    kind, filled = {ours: theirs for theirs, ours in _TYPES.items()}[dtype], shard_bytes
    for name, size in sizes.items():
        if filled + size > shard_bytes:
            shards, filled = [*shards, {}], 0
        shards[-1][name] = {
            "dtype": kind,
            "shape": shapes[name],
            "data_offsets": [filled, filled := filled + size],
        }
    several = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    entries = dict(zip(several if len(shards) > 1 else [SAFETENSORS_FILES.single], shards, strict=True))
    files, checksums = {name: file for file in entries for name in entries[file]}, dict.fromkeys(shapes, 0)
    starts = {file: len(_header(own, checksums)) for file, own in entries.items()}

    def write(file: str, place: int, content: Any) -> None:
        (folder / file).touch()
        with (folder / file).open("r+b") as stream:
            stream.seek(place)
            stream.write(content)

    for name, tensor in tensors:
        array, file = np.ascontiguousarray(tensor, dtype), files[name]
        write(file, starts[file] + entries[file][name]["data_offsets"][0], array.reshape(-1).view(np.uint8))
        checksums[name] = checksum(array)
    for file, own in entries.items():
        write(file, 0, _header(own, checksums))
    if len(shards) > 1:
        write_json(
            folder / SAFETENSORS_FILES.shard_index,
            {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files},
        )


def _header(entries: dict[str, Any], checksums: Mapping[str, int]) -> bytes:
    """Returns what comes before a safetensors file's tensors. Its length does not depend on the checksums."""
    own = ", ".join(f"{json.dumps(name)}: {checksums[name]:10}" for name in entries)
    content = json.dumps({"__metadata__": {"format": "pt", _CHECKSUMS: f"{{{own}}}"}} | entries).encode()
    content += b" " * (-len(content) % 8)
    return len(content).to_bytes(8, "little") + content


def checksum(array: np.ndarray) -> int:
    data = array.reshape(-1).view(np.uint8)
    data.flags.writeable = False  # the library takes no other buffer without a copy
    return google_crc32c.value(data)


def _paths(folder: Path, files: WeightFiles) -> list[Path]:
    if (folder / files.single).is_file():
        return [folder / files.single]
    shards, suffix = (
        read_json(index := folder / files.shard_index).get("weight_map"),
        Path(files.single).suffix,
    )
    if not (
        shards and isinstance(shards, dict) and all(str(one).endswith(suffix) for one in shards.values())
    ):
        raise _damaged(index, "it lists no shards")
    paths = sorted({folder / Path(name).name for name in shards.values()})
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"{missing[0]} is listed in {index.name} and does not exist; fetch the model again.")
    return paths


def _safetensors(path: Path) -> NamedTensors:
    def read(name: str) -> np.ndarray:
        # Opened anew each time, so that the pages already read do not stay mapped.
        with safetensors.safe_open(path, "np") as file:
            if (kind := file.get_slice(name).get_dtype()) not in _TYPES:
                raise _quantized(path, name, kind)
            array = file.get_tensor(name)
        if name in checksums and checksum(array) != checksums[name]:
            raise _damaged(path, f"{name} fails its checksum")
        return array.astype(np.float32, copy=False)

    tensors = {}
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            checksums = json.loads(metadata.get(_CHECKSUMS, "{}"))
            for name in file.keys():  # noqa: SIM118 (not a dictionary)
                shape, kind = file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()
                tensors[name] = Tensor(
                    tuple(shape), _TYPES.get(kind, "float32"), functools.partial(read, name)
                )
    except (safetensors.SafetensorError, ValueError) as error:
        raise _damaged(path, str(error)) from None
    if metadata.get("format") == "tf":
        raise UserError(f"{path} holds TensorFlow weights; save the model from PyTorch or Flax.")
    for name, tensor in tensors.items():
        yield _from_flax(name, tensor) if metadata.get("format") == "flax" else (name, tensor)


def _pytorch(path: Path) -> NamedTensors:
    try:
        import torch
    except ImportError:
        raise needs_torch(path.name) from None

    def read(name: str, tensor: Any) -> np.ndarray:
        if not tensor.is_floating_point():
            raise _quantized(path, name, tensor.dtype)
        verify_once()
        return tensor.detach().float().numpy()

    # Files from before PyTorch 1.6 are not archives. They cannot be mapped, and have no checksums.
    is_archive = zipfile.is_zipfile(path)
    verify_once = functools.cache(lambda: _verify_archive(path) if is_archive else None)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception:  # a damaged pickle can raise anything
        state = None
    if not isinstance(state, dict) or not all(torch.is_tensor(value) for value in state.values()):
        raise UserError(
            f"{path} is cut off, or holds more than weights and is not safe to open; fetch it again."
        )
    for name, tensor in state.items():
        kind = {torch.float16: "float16", torch.bfloat16: "bfloat16"}.get(tensor.dtype, "float32")
        yield name, Tensor(tuple(tensor.shape), kind, functools.partial(read, name, tensor))


def _verify_archive(path: Path) -> None:
    """Checks the CRCs of a PyTorch file, which `torch.load` ignores. PyTorch can be told to write none."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = (
                archive.testzip() if all(one.CRC or not one.file_size for one in archive.filelist) else None
            )
    except (zipfile.BadZipFile, NotImplementedError, EOFError, ValueError) as error:
        raise _damaged(path, str(error)) from None
    if member:
        raise _damaged(path, f"{member} fails its checksum")


def _msgpack(path: Path) -> NamedTensors:
    def read(name: str) -> np.ndarray:
        if "float" not in arrays[name].dtype.name or arrays[name].itemsize == 1:
            raise _quantized(path, name, arrays[name].dtype)
        return arrays[name].astype(np.float32, copy=False)

    content = path.read_bytes()
    try:
        arrays = flax.traverse_util.flatten_dict(flax.serialization.msgpack_restore(content), sep=".")
        kinds = {name: array.dtype.name for name, array in arrays.items()}
    except Exception:  # damaged data can raise anything
        raise _damaged(path, "it is not a Flax model's parameters") from None
    for name, kind in kinds.items():
        kind = kind if kind in _TYPES.values() else "float32"
        yield _from_flax(name, Tensor(arrays[name].shape, kind, functools.partial(read, name)))


def _from_flax(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Renames a tensor of a Flax model for its PyTorch twin, whose matrices are transposed."""
    module, _, leaf = name.rpartition(".")
    if leaf == "kernel":
        return f"{module}.weight", tensor.transposed()
    return f"{module}.weight" if leaf in ("scale", "embedding") else name, tensor


def _damaged(path: Path, reason: str) -> UserError:
    reason = " ".join(reason.split())
    return UserError(f"{path} is cut off or damaged ({reason:.200}); fetch it again, or restore a good copy.")


def _quantized(path: Path, name: str, kind: object) -> UserError:
    return UserError(f"{path} holds {name} as {kind}; give a model that is not quantized.")
