"""The kinds of model that transformers and we both know, and their `config.json`."""

from typing import Any, Protocol

from t5x_ru.errors import UserError
from t5x_ru.hub import bart, bert, bertsum, gpt2, t5
from t5x_ru.hub.tensors import Tensors
from t5x_ru.hub.weights import WeightMap
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.families import make_config
from t5x_ru.models.parameters import Parameters


class Form(Protocol):
    """How transformers stores one kind of model. A module with these functions serves."""

    def usual_settings(self, family: str) -> dict[str, Any]:
        """What transformers assumes where `config.json` is silent: special ids and the tokenizer's class.

        An id that the family can do without is None.
        """

    def read_architecture(self, settings: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
        """The family is the `model_type`, unless this gives another."""

    def write_architecture(self, config: Any) -> dict[str, Any]: ...

    def for_export(self, config: Any, parameters: Parameters) -> tuple[Any, Parameters]: ...

    def weight_map(self, config: Any) -> WeightMap: ...


# By `model_type`.
FORMS: dict[str, Form] = {
    **dict.fromkeys(["t5", "mt5", "umt5"], t5),
    **dict.fromkeys(["bart", "mbart", "pegasus"], bart),
    "gpt2": gpt2,
    "bert": bert,
    "encoder-decoder": bertsum,
}
_OTHER_TYPES = {("bertsum", None): "encoder-decoder", ("bertsum", "decoder"): "bert"}


def model_type_of(config: ModelConfig, lacks: str | None = None) -> str:
    kind = _OTHER_TYPES.get((config.family, lacks), config.family)
    if kind not in FORMS:
        raise UserError(
            f"A {config.family} model has no Hugging Face form; copy its run folder, which holds all that "
            "`t5x-ru summarize` and `Summarizer.load` need."
        )
    return kind


def complete_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """`config.json` over its family's usual values. A model that we cannot run is refused."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FORMS:
        raise UserError(f"{name} has the model_type {kind!r}; t5x_ru opens {', '.join(FORMS)}.")
    if settings.get("is_encoder_decoder") is False and _has_both_stacks(kind):
        raise UserError(f"{name} is only an encoder or a decoder; give a whole model.")
    return FORMS[kind].usual_settings(kind) | settings


def read_config(settings: dict[str, Any], tensors: Tensors) -> ModelConfig:
    form = FORMS[kind := settings["model_type"]]
    end, start, pad = (settings.get(f"{role}_token_id") for role in ("eos", "decoder_start", "pad"))
    end = end[0] if isinstance(end, list) and end else end
    needless = {name for name, value in form.usual_settings(kind).items() if value is None}
    for name, value in ("eos_token_id", end), ("pad_token_id", pad):
        if value is None and name not in needless:
            raise UserError(f"Its config.json gives no {name}; put that token's id there.")
    end = 0 if end is None else end
    return make_config(
        **{"family": kind} | form.read_architecture(settings, tensors),
        start_id=end if start is None else start,
        end_id=end,
        pad_id=end if pad is None else pad,
    )


def write_config(config: ModelConfig, lacks: str | None = None) -> dict[str, Any]:
    kind = model_type_of(config, lacks)
    settings = {"model_type": kind, **FORMS[kind].write_architecture(config)}
    if _has_both_stacks(kind):
        settings |= {"is_encoder_decoder": True, "decoder_start_token_id": config.start_id}
    return settings | {"eos_token_id": config.end_id, "pad_token_id": config.pad_id}


def _has_both_stacks(kind: str) -> bool:
    return FORMS[kind].usual_settings(kind).get("is_encoder_decoder", True)
