"""Fetches a file of a data set from the Hugging Face hub, whole or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from t5x_ru.errors import UserError
from t5x_ru.io.storage import cache_home, scratch_folder


def fetch(dataset: str, name: str, revision: str, folder: Path | None = None) -> Path:
    with _downloading(f"{name} of {dataset}"):
        return Path(
            str(
                huggingface_hub.hf_hub_download(
                    dataset, name, repo_type="dataset", revision=revision, local_dir=folder
                )
            )
        )


@contextlib.contextmanager
def fetched_briefly(dataset: str, name: str, revision: str) -> Iterator[Path]:
    """Yields a file, and then removes it. One that the hub's cache holds already is used there, and stays."""
    kept = huggingface_hub.try_to_load_from_cache(dataset, name, repo_type="dataset", revision=revision)
    with scratch_folder(cache_home() / "downloads") as folder:
        yield Path(kept) if isinstance(kept, str) else fetch(dataset, name, revision, folder)


def list_files(dataset: str, revision: str) -> list[str]:
    with _downloading(f"the list of files of {dataset}"):
        return huggingface_hub.HfApi().list_repo_files(dataset, repo_type="dataset", revision=revision)


class NotOnHubError(UserError):
    """The hub answers, and the data set has no such file."""


@contextlib.contextmanager
def _downloading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, errors.HTTPError, errors.EntryNotFoundError) as error:
        cause = str(error).partition("\n")[0][:150]
        raise (NotOnHubError if isinstance(error, errors.RemoteEntryNotFoundError) else UserError)(
            f"Cannot download {what} ({cause}); check the connection and run the same command "
            "again, or give a folder that holds the data set's files with --task-dir."
        ) from None
