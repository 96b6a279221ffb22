"""Opens a folder that transformers saved."""

import functools
import logging
from pathlib import Path
from typing import Any, Protocol

from t5x_ru.decoding.options import split_settings
from t5x_ru.errors import UserError
from t5x_ru.hub import t5
from t5x_ru.hub.tensors import Tensors, open_tensors
from t5x_ru.hub.weights import WeightMap, match_tensors, read_parameters
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import Parameters
from t5x_ru.saved_model import SavedModel
from t5x_ru.storage import read_json
from t5x_ru.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
OWN_SETTINGS = "t5x_ru"  # a key in config.json, for what transformers has no place for
DEFAULT_INPUT_TOKENS = 512


class Family(Protocol):
    """How transformers stores one kind of model. A module with these functions serves."""

    def read_config(self, settings: dict[str, Any], tensors: Tensors) -> ModelConfig: ...

    def write_config(self, config: ModelConfig) -> dict[str, Any]: ...

    def for_export(self, config: ModelConfig, parameters: Parameters) -> tuple[ModelConfig, Parameters]: ...

    def weight_map(self, config: ModelConfig) -> WeightMap: ...


FAMILIES: dict[str, Family] = {"t5": t5}


def family_of(settings: dict[str, Any], name: str) -> Family:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"{name} has the model_type {kind!r}; t5x_ru opens {', '.join(FAMILIES)}.")
    return FAMILIES[kind]


def open_hub_folder(folder: Path, name: str) -> SavedModel:
    settings = read_json(folder / CONFIG_FILE)
    family, tensors = family_of(settings, name), open_tensors(folder)
    try:
        config = family.read_config(settings, tensors)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    weights = family.weight_map(config)
    tensors = match_tensors(tensors, weights, config, name)

    generation = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).is_file() else settings
    followed, missed = split_settings(generation)
    if missed:
        listed = ", ".join(f"{setting}={value}" for setting, value in missed.items())
        log.warning(
            "%s asks for %s, which t5x_ru lacks; transformers may summarize differently.", name, listed
        )
    vocabulary = Vocabulary.load(folder)
    return SavedModel(
        name=name,
        config=config,
        vocabulary=vocabulary,
        read_parameters=functools.partial(read_parameters, tensors, weights, config),
        decoding={"decoder_start_token_id": config.start_id, "eos_token_id": config.end_id} | followed,
        prefix=settings.get(OWN_SETTINGS, {}).get("prefix", ""),
        max_input_tokens=vocabulary.max_length or DEFAULT_INPUT_TOKENS,
    )
