"""T5 as transformers stores it."""

import dataclasses
from typing import Any

from t5x_ru.errors import UserError, require_choice
from t5x_ru.hub.tensors import Tensors, same_tensor
from t5x_ru.hub.weights import WeightMap
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import Parameters

# Our field: their key, and the value that they assume where a file omits it.
_FIELDS = {
    "vocab_size": ("vocab_size", 32128),
    "embed_dim": ("d_model", 512),
    "head_dim": ("d_kv", 64),
    "mlp_dim": ("d_ff", 2048),
    "num_heads": ("num_heads", 8),
    "encoder_layers": ("num_layers", 6),
    "relative_buckets": ("relative_attention_num_buckets", 32),
    "relative_max_distance": ("relative_attention_max_distance", 128),
    "norm_epsilon": ("layer_norm_epsilon", 1e-6),
    "start_id": ("decoder_start_token_id", 0),
    "end_id": ("eos_token_id", 1),
    "pad_id": ("pad_token_id", 0),
}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "silu"}
_SYNONYMS = {"gelu_pytorch_tanh": "gelu_new", "swish": "silu"}
_EMBEDDING, _HEAD = "shared.weight", "lm_head.weight"
_EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def read_config(settings: dict[str, Any], tensors: Tensors) -> ModelConfig:
    fields = {ours: settings.get(theirs, default) for ours, (theirs, default) in _FIELDS.items()}
    kind = str(settings.get("feed_forward_proj", "relu"))
    activation = settings.get(
        "dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    )
    activation = _SYNONYMS.get(activation, activation)
    require_choice("The activation", activation, _ACTIVATIONS)
    # transformers 5 writes `tie_word_embeddings: true` for every T5. The tensors tell the truth.
    flag = settings.get("tie_word_embeddings") is not False
    embedding = next((tensors[name] for name in (_EMBEDDING, *_EMBEDDING_COPIES) if name in tensors), None)
    tied = flag and (_HEAD not in tensors or embedding is None or same_tensor(embedding, tensors[_HEAD]))
    if settings.get("is_encoder_decoder") is False:
        raise UserError("It is only the encoder of a T5; give a whole model.")
    return ModelConfig(
        **fields,
        decoder_layers=settings.get("num_decoder_layers") or fields["encoder_layers"],
        activation=_ACTIVATIONS[activation],
        gated=settings.get("is_gated_act", kind.startswith("gated-")),
        tie_embeddings=tied,
        scale_output=settings.get("scale_decoder_outputs", flag),
    )


def write_config(config: ModelConfig) -> dict[str, Any]:
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)
    kind = "gated-" * config.gated + activation
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **{theirs: getattr(config, ours) for ours, (theirs, _) in _FIELDS.items()},
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": "gated-gelu" if kind == "gated-gelu_new" else kind,
        "dense_act_fn": activation,
        "is_gated_act": config.gated,
        "tie_word_embeddings": config.tie_embeddings,
    }


def for_export(config: ModelConfig, parameters: Parameters) -> tuple[ModelConfig, Parameters]:
    """The same function in a form that transformers 4 can state, where only a tied head scales its input."""
    if config.tie_embeddings == config.scale_output:
        return config, parameters
    head = parameters["embedding.table" if config.tie_embeddings else "head.table"]
    head = head * config.embed_dim**-0.5 if config.scale_output else head
    return dataclasses.replace(config, tie_embeddings=False, scale_output=False), parameters | {
        "head.table": head
    }


def weight_map(config: ModelConfig) -> WeightMap:
    names = {"embedding.table": _EMBEDDING, "head.table": _HEAD}
    attention = {"query": "q", "key": "k", "value": "v", "output": "o"}
    feed_forward = {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}
    for stack in "encoder", "decoder":
        blocks = [("self_attention", "SelfAttention", attention)]
        blocks += [("cross_attention", "EncDecAttention", attention)] * (stack == "decoder")
        blocks += [("feed_forward", "DenseReluDense", feed_forward)]
        for number, (ours, theirs, matrices) in enumerate(blocks):
            block = f"{stack}.block.{{}}.layer.{number}"
            names[f"{stack}.layers.{ours}_norm.scale"] = f"{block}.layer_norm.weight"
            for matrix, letter in matrices.items():
                names[f"{stack}.layers.{ours}.{matrix}.kernel"] = f"{block}.{theirs}.{letter}.weight"
        names[f"{stack}.position_bias.table"] = (
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        )
        names[f"{stack}.final_norm.scale"] = f"{stack}.final_layer_norm.weight"
    aliases = dict.fromkeys([*_EMBEDDING_COPIES, *[_HEAD] * config.tie_embeddings], _EMBEDDING)
    return WeightMap(
        names, aliases, dead=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
    )
