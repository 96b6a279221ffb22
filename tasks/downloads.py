"""Fetches a file of a data set from the Hugging Face hub, whole or not at all."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from t5x_ru.errors import UserError


def fetch(dataset: str, name: str, revision: str | None = None) -> Path:
    try:
        return Path(
            str(huggingface_hub.hf_hub_download(dataset, name, repo_type="dataset", revision=revision))
        )
    except (OSError, errors.HTTPError, errors.EntryNotFoundError) as error:
        cause = str(error).partition("\n")[0][:150]
        raise UserError(
            f"Cannot download {name} of {dataset} ({cause}); check the connection and run the same command "
            "again, or give a folder that holds the data set's files with --task-dir."
        ) from None
