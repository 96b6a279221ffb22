"""The kinds of model that transformers and we both know, and their `config.json`."""

from typing import Any, Protocol

from t5x_ru.errors import UserError
from t5x_ru.hub import bart, t5
from t5x_ru.hub.tensors import Tensors
from t5x_ru.hub.weights import WeightMap
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import Parameters


class Family(Protocol):
    """How transformers stores one kind of model. A module with these functions serves."""

    def usual_settings(self, family: str) -> dict[str, Any]:
        """What transformers assumes where `config.json` is silent: special ids and the tokenizer's class."""

    def read_architecture(self, settings: dict[str, Any], tensors: Tensors) -> dict[str, Any]: ...

    def write_architecture(self, config: ModelConfig) -> dict[str, Any]: ...

    def for_export(self, config: ModelConfig, parameters: Parameters) -> tuple[ModelConfig, Parameters]: ...

    def weight_map(self, config: ModelConfig) -> WeightMap: ...


FAMILIES: dict[str, Family] = {"t5": t5, "mt5": t5, "umt5": t5, "bart": bart, "mbart": bart, "pegasus": bart}


def complete_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """`config.json` over its family's usual values. A model that we cannot run is refused."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"{name} has the model_type {kind!r}; t5x_ru opens {', '.join(FAMILIES)}.")
    if settings.get("is_encoder_decoder") is False:
        raise UserError(f"{name} is only an encoder or a decoder; give a whole model.")
    return FAMILIES[kind].usual_settings(kind) | settings


def read_config(settings: dict[str, Any], tensors: Tensors) -> ModelConfig:
    end, start = settings["eos_token_id"], settings["decoder_start_token_id"]
    end = end[0] if isinstance(end, list) and end else end
    return ModelConfig(
        **FAMILIES[settings["model_type"]].read_architecture(settings, tensors),
        family=settings["model_type"],
        start_id=end if start is None else start,
        end_id=end,
        pad_id=settings["pad_token_id"],
    )


def write_config(config: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": config.family,
        **FAMILIES[config.family].write_architecture(config),
        "is_encoder_decoder": True,
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.end_id,
        "pad_token_id": config.pad_id,
    }
