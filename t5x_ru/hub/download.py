"""Fetches from the hub the files of a model that we read, and no others."""

import json
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from t5x_ru.errors import UserError
from t5x_ru.hub.families import complete_settings
from t5x_ru.hub.loading import CONFIG_FILE, GENERATION_FILE
from t5x_ru.hub.tensors import PYTORCH_FILES, SAFETENSORS_FILES, has_weights
from t5x_ru.storage import read_json
from t5x_ru.text import tokenizer_files

_KINDS = "a model is a run folder, a Hugging Face folder or a hub name"


def download(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder in Hugging Face's cache that holds the model."""
    parent = Path(name).parent
    if parent != Path() and parent.is_dir():  # a mistyped path must not fetch a stranger's model
        raise UserError(f"{name} does not exist; {_KINDS}.")

    def fetch(*patterns: str) -> Path:
        return Path(
            str(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
        )

    try:
        folder = fetch(CONFIG_FILE, GENERATION_FILE, *tokenizer_files.FILES)
        if not (folder / CONFIG_FILE).is_file():
            raise UserError(f"{name} has no {CONFIG_FILE} on the hub; give a model saved by transformers.")
        complete_settings(read_json(folder / CONFIG_FILE), name)  # before gigabytes are fetched in vain
        if not weights:
            return folder
        fetch(*SAFETENSORS_FILES)
        return folder if has_weights(folder, SAFETENSORS_FILES) else fetch(*PYTORCH_FILES)
    except errors.HFValidationError:
        raise UserError(f"{name} does not exist; {_KINDS}.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {revision}; give a branch, a tag or a commit.") from None
    except errors.RepositoryNotFoundError:
        remedy = "check the name, or run `hf auth login` if it is private"
        raise UserError(f"{name} is neither a folder here nor a model on the hub; {remedy}.") from None
    except (OSError, errors.HTTPError, json.JSONDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{name} is not a folder here, and could not be fetched from the hub; "
            f"check the name and the connection. ({cause})"
        ) from None
