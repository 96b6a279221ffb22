"""Opens a folder that transformers saved."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from t5x_ru.decoding.options import split_settings
from t5x_ru.errors import UserError
from t5x_ru.hub.families import FORMS, complete_settings, read_config
from t5x_ru.hub.tensors import open_tensors
from t5x_ru.hub.weights import match_tensors, read_parameters
from t5x_ru.models.config import ModelConfig
from t5x_ru.saved_model import SavedModel, structural_decoding
from t5x_ru.storage import read_json
from t5x_ru.text.conventions import Conventions
from t5x_ru.text.languages import CODES
from t5x_ru.text.tokenizer_files import OWN_SETTINGS, read_folder
from t5x_ru.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
DEFAULT_INPUT_TOKENS = 512


def open_hub_folder(folder: Path, name: str) -> SavedModel:
    settings, tensors = complete_settings(read_json(folder / CONFIG_FILE), name), open_tensors(folder)
    try:
        config = read_config(settings, tensors)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    weights = FORMS[settings["model_type"]].weight_map(config)
    stored_types = {tensor.dtype for key, tensor in tensors.items() if not weights.is_dead(key)}
    tensors = match_tensors(tensors, weights, config, name)
    decoding = _decoding(folder, settings, config, name)

    ids = {"eos_token": config.end_id, "pad_token": config.pad_id}
    spec = read_folder(folder, settings["tokenizer_class"] or "", {} if weights.lacks else ids)
    if spec.conventions == Conventions():  # else it is our export, which has its own
        spec = dataclasses.replace(spec, conventions=config.conventions)
    vocabulary = Vocabulary(spec)
    if weights.lacks:
        config = config.with_ids_of(vocabulary)
        decoding = structural_decoding(config, vocabulary)
    if (languages := vocabulary.spec.languages) and not languages.target:
        openers = (decoding.get(key) for key in ("forced_bos_token_id", "decoder_start_token_id"))
        tokens = (vocabulary.token_at(index) for index in openers if index is not None)
        code = next((token for token in tokens if token in CODES[languages.tokenizer_class]), None)
        vocabulary = vocabulary.with_languages(None, code)
    if languages:  # in training, mBART starts from the last token of the target
        config = dataclasses.replace(config, start_id=vocabulary.framing.targets.after[-1])
    longest = vocabulary.spec.max_length or config.longest or DEFAULT_INPUT_TOKENS
    return SavedModel(
        name=name,
        config=config,
        vocabulary=vocabulary,
        read_parameters=functools.partial(read_parameters, tensors, weights),
        lacks=weights.lacks,
        decoding=decoding,
        prefix=settings.get(OWN_SETTINGS, {}).get("prefix", ""),
        max_input_tokens=min(longest, config.longest or longest),
        dtype=stored_types.pop() if len(stored_types) == 1 else "float32",
    )


def _decoding(folder: Path, settings: dict[str, Any], config: ModelConfig, name: str) -> dict[str, Any]:
    stated = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).is_file() else settings
    followed, missed = split_settings(stated)
    for option in config.refused_options:
        if (value := followed.pop(option, None)) and (option, value) != ("max_length", 20):  # an old default
            missed[option] = value
    if missed:
        listed = ", ".join(f"{setting}={value}" for setting, value in missed.items())
        log.warning(
            "%s asks for %s, which t5x_ru lacks; transformers may summarize differently.", name, listed
        )
    start = config.start_id if stated.get("bos_token_id") is None else stated["bos_token_id"]
    return {"decoder_start_token_id": start, "eos_token_id": config.end_id} | followed
