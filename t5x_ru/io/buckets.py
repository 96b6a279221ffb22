"""Paths that may lie in a Google Cloud Storage bucket, and the few things that a bucket does differently.

An object appears whole or not at all, but a bucket has no append, file lock or cheap rename.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, cast

from t5x_ru.errors import UserError
from t5x_ru.io.environment import prepare_environment


def is_address(name: str | Path) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", str(name)) is not None


def in_bucket(name: str | Path) -> bool:
    return str(name).startswith("gs://")


def locate(name: str | Path) -> Path:
    """Returns a local path, or one in a bucket, which has those of a Path's methods that we use."""
    if not is_address(name):
        return Path(name).expanduser()
    if not in_bucket(name):
        raise UserError(f"{name} is neither a local path nor a gs:// one; mount it, or copy it here.")
    if re.search(r"[*?#\[\]]", str(name)) or not str(name).removeprefix("gs://").strip("/"):
        raise UserError(f"{name} cannot name a folder; write gs://BUCKET/FOLDER, without * ? # [ or ].")
    prepare_environment()
    import fsspec.config
    from etils import epath

    # Other hosts and Orbax write there too, so a remembered listing would soon be wrong.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(name))


def resolved(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def file_sizes(folder: Path) -> dict[str, int]:
    """Returns the size of each file in a folder, which need not exist. In a bucket that takes one listing."""
    if not in_bucket(folder):
        return {path.name: path.stat().st_size for path in folder.glob("[!.]*") if path.is_file()}
    with contextlib.suppress(FileNotFoundError):
        listed = _client().ls(str(folder), detail=True)
        return {
            entry["name"].rpartition("/")[2]: entry["size"] for entry in listed if entry["type"] == "file"
        }
    return {}


def names_in(folder: Path) -> list[str]:
    """Lists a folder's files and folders. One that does not exist has none."""
    with contextlib.suppress(FileNotFoundError):
        # A bucket may list an empty object that stands for the folder itself.
        return sorted({path.name for path in folder.iterdir() if path != folder})
    return []


def read_range(name: str, start: int, stop: int) -> bytes:
    if in_bucket(name):
        return _client().cat_file(name, start, stop) if stop > start else b""
    descriptor = os.open(name, os.O_RDONLY)  # a file object would take longer than reading an example
    try:
        return os.pread(descriptor, stop - start, start)
    finally:
        os.close(descriptor)


def remove_folder(folder: Path) -> None:
    if in_bucket(folder):
        _client().rm(str(folder), recursive=True)
    else:
        shutil.rmtree(folder)


@contextlib.contextmanager
def local_copy(folder: Path, wanted: Container[str] | None = None) -> Iterator[Path]:
    """Yields a folder's files, or those `wanted`, in a place where a library can open them."""
    if not in_bucket(folder):
        yield folder
        return
    if not (names := file_sizes(folder)):
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(folder))
    with tempfile.TemporaryDirectory() as copy:
        for name in names:
            if wanted is None or name in wanted:
                Path(copy, name).write_bytes((folder / name).read_bytes())
        yield Path(copy)


def _client() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")
