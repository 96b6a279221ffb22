"""GPT-2 (Radford et al., 2019), which ruGPT-3 shares: one causal stack over text, separator and summary.

A batch's inputs and targets are laid end to end. Every input then comes before its own targets, so the
usual causal mask over segments serves packed rows too, and the head reads only the targets' places.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from t5x_ru.data.batch import Lengths
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.errors import UserError, require_integer
from t5x_ru.layers.attention import Attention
from t5x_ru.layers.config import Style
from t5x_ru.layers.embeddings import TokenTable
from t5x_ru.layers.positions import positions_in
from t5x_ru.layers.transformer import Hidden, Layer, Segments, Stack
from t5x_ru.models.bart import MbartConfig, adamw_defaults
from t5x_ru.models.costs import Cost
from t5x_ru.models.family import Family, HubFormat, HubSettings
from t5x_ru.models.hub_settings import (
    our_activation,
    read_dropout,
    require_defaults,
    their_activation,
    untied_against_flag,
    write_dropout,
)
from t5x_ru.models.interface import Context, Encoded
from t5x_ru.models.token_tables import TokenTables
from t5x_ru.models.transformer import Transformer
from t5x_ru.models.transformer_config import TransformerConfig
from t5x_ru.models.transformer_costs import TransformerCosts, layer_cost
from t5x_ru.models.transformer_decoder import DecoderCache, KeysAndValues, TransformerDecoder
from t5x_ru.models.weight_map import Tensors, WeightMap, module_names
from t5x_ru.ops.attention import AttentionSpec
from t5x_ru.ops.backends import BoundAttention
from t5x_ru.ops.compute import Compute
from t5x_ru.ops.devices import paced
from t5x_ru.parallel.sharding import constrain
from t5x_ru.text.tokenizers.text_layout import TextLayout

_LEAST_TEXT = 16  # tokens, with the separator
# Our field: their key, and the value that they assume where a file omits it.
_FIELDS = {
    "vocab_size": ("vocab_size", 50257),
    "embed_dim": ("n_embd", 768),
    "num_heads": ("n_head", 12),
    "decoder_layers": ("n_layer", 12),
    "max_positions": ("n_positions", 1024),
    "norm_epsilon": ("layer_norm_epsilon", 1e-5),
}
_DROPOUT = {
    "embedding_dropout": "embd_pdrop",
    "residual_dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_TABLES = TokenTables("transformer.wte.weight", "lm_head.weight", optional_prefix="transformer.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptConfig(TransformerConfig):
    family: str = "gpt2"
    encoder_layers: int = 0
    activation: str = "gelu_tanh"
    scale_output: bool = False
    norm_epsilon: float = 1e-5
    activation_dropout: float = 0.0

    style: ClassVar[Style] = dataclasses.replace(
        MbartConfig.style, embedding_norm=False, fixed_padding=False, position_offset=0
    )
    fixed: ClassVar[dict[str, Any]] = {
        "gated": False,
        "scale_output": False,
        "scale_embedding": False,
        "share_embeddings": True,
        "encoder_layers": 0,
    }
    continues_input: ClassVar[bool] = True
    # transformers counts the prompt in these, padding and all, so that a summary would depend on its batch.
    refused_options: ClassVar[tuple[str, ...]] = ("max_length", "min_length", "forced_bos_token_id")
    labels: ClassVar[str | None] = None

    def self_attention_spec(self, length: int, causal: bool, compute: Compute) -> AttentionSpec:
        """Even a single example needs its segments, as its inputs' padding lies inside the row."""
        return super().self_attention_spec(length, causal, compute)._replace(packed=True)

    def input_capacity(self, wanted: int, written: int) -> int:
        if self.max_positions - written < min(_LEAST_TEXT, wanted):
            raise UserError(
                f"A summary of {written} tokens leaves too few of the model's {self.max_positions} positions "
                "for its text; keep summaries shorter."
            )
        return min(wanted, self.max_positions - written)

    def length_option(self, tokens: int) -> dict[str, int]:
        return {"max_new_tokens": min(tokens, self.max_positions // 2)}

    def require_options(self, options: DecodingOptions, name: str) -> None:
        for option in self.refused_options:
            if getattr(options, option):
                raise UserError(
                    f"For a GPT, {option} would count the text too; use max_new_tokens or min_new_tokens."
                )
        self.input_capacity(self.max_positions, options.steps)


class GptCosts(TransformerCosts):
    def layers(self, lengths: Lengths, compute: Compute, tensor: int) -> list[Cost]:
        spec = self.config.self_attention_spec(sum(lengths), True, compute)
        return [layer_cost(self.config, self.config.decoder_layers, [spec], compute, tensor)]


class Gpt(Transformer):
    def __init__(self, config: GptConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = TokenTable(config.vocab_size, config.embed_dim, 0.02, rngs)
        self.decoder = Stack(config, True, rngs)
        self.head = (
            None if config.tie_embeddings else TokenTable(config.vocab_size, config.embed_dim, 0.02, rngs)
        )
        self.encoder_embedding = self.logits_bias = None
        # So that the stream does not grow with depth.
        for last in self.decoder.layers.self_attention.output, self.decoder.layers.feed_forward.down:
            last.kernel[...] *= (2 * config.decoder_layers) ** -0.5

    def encode(self, embedded: Hidden, segments: Segments, context: Context) -> Hidden:
        return embedded

    def decoder_inputs(
        self, targets: Int[Array, "batch length"], segments: Segments
    ) -> Int[Array, "batch length"]:
        """Returns the targets as they are, since `decode` shifts the states instead."""
        return targets

    def decode(
        self, embedded: Hidden, segments: Segments, encoded: Encoded, context: Context, causal: bool = True
    ) -> Hidden:
        own = segments[:, :, None] == encoded.segments[:, None, :]
        read, written = own.sum(-1), positions_in(segments)
        states = self.decoder(
            jnp.concatenate([encoded.states, embedded], axis=1),
            jnp.concatenate([encoded.segments, segments], axis=1),
            context.compute,
            context.dropout,
            positions=jnp.concatenate([positions_in(encoded.segments), read + written], axis=1),
            causal=causal,
        )
        # A target follows the one before it, and the first follows its example's last input.
        before = encoded.tokens.shape[1] + jnp.arange(written.shape[1]) - 1
        before = jnp.where(written > 0, before, jnp.maximum(own.argmax(-1) + read - 1, 0))
        return jnp.take_along_axis(states, before[..., None], axis=1)


class GptDecoder(TransformerDecoder):
    """Its memory is the keys and values of the prompt. The last token of that is left to the first step."""

    def prefill(self, inputs: Int[Array, "batch length"], segments: Segments) -> list[KeysAndValues]:
        (x, own), layers = self._first_layer_inputs(inputs, segments), []
        for layer in self.model.decoder.layers:
            x, kept = paced(_read_prompt(layer, x, own))
            layers.append(kept)
        return layers

    @jax.jit
    def _first_layer_inputs(
        self, inputs: Int[Array, "batch length"], segments: Segments
    ) -> tuple[Hidden, BoundAttention]:
        decoder = self.model.decoder
        x = decoder.begin(self.model.embed(inputs), positions_in(segments), self.compute)
        return constrain(x, "batch"), decoder.self_attention(segments, self.compute)

    def start(
        self, prefilled: list[KeysAndValues], visible: Bool[Array, "batch length"], beams: int, steps: int
    ) -> DecoderCache:
        return super().start(prefilled, jnp.pad(visible[:, 1:], ((0, 0), (0, 1))), beams, steps)

    def _positions(
        self, cache: DecoderCache, steps: Int[Array, "batch #query"]
    ) -> Int[Array, "batch #query"]:
        return cache.visible.sum(-1) + steps


@jax.jit
def _read_prompt(layer: Layer, x: Hidden, own: BoundAttention) -> tuple[Hidden, KeysAndValues]:
    kept: KeysAndValues = []

    def read_self(attention: Attention, x: Hidden) -> Hidden:
        queries, keys, values = attention.project(x, x)
        kept.extend([keys.swapaxes(1, 2), values.swapaxes(1, 2)])
        return attention.combine(own(queries, keys, values))

    return layer(x, read_self, None), kept


def _read_architecture(settings: HubSettings, tensors: Tensors) -> dict[str, Any]:
    require_defaults(
        settings, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    fields = {ours: settings.get(theirs, default) for ours, (theirs, default) in _FIELDS.items()}
    require_integer("n_embd", fields["embed_dim"])
    require_integer("n_head", fields["num_heads"])
    fields |= _TABLES.read_ties(tensors, settings) | read_dropout(settings, _DROPOUT)
    return fields | {
        "head_dim": fields["embed_dim"] // fields["num_heads"],
        "mlp_dim": settings.get("n_inner") or 4 * fields["embed_dim"],
        "activation": our_activation(settings.get("activation_function", "gelu_new")),
    }


def _write_architecture(config: GptConfig) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: getattr(config, ours) for ours, (theirs, _) in _FIELDS.items()},
        "n_inner": config.mlp_dim,
        "activation_function": their_activation(config.activation),
        "tie_word_embeddings": config.tie_embeddings,
        **write_dropout(config, _DROPOUT),
    }


def _weight_map(config: GptConfig) -> WeightMap:
    layer, joined = "transformer.h.{}", ["query", "key", "value"]
    norms = {
        "decoder.layers.self_attention_norm": f"{layer}.ln_1",
        "decoder.layers.feed_forward_norm": f"{layer}.ln_2",
        "decoder.final_norm": "transformer.ln_f",
    }
    matrices = {
        **{f"decoder.layers.self_attention.{name}": f"{layer}.attn.c_attn" for name in joined},
        "decoder.layers.self_attention.output": f"{layer}.attn.c_proj",
        "decoder.layers.feed_forward.up": f"{layer}.mlp.c_fc",
        "decoder.layers.feed_forward.down": f"{layer}.mlp.c_proj",
    }
    tables = _TABLES.names | {"decoder.positions.table": "transformer.wpe.weight"}
    return WeightMap(
        tables | module_names(norms, matrices),
        dead=("*.attn.bias", "*.attn.masked_bias"),
        optional_prefix=_TABLES.optional_prefix,
        transposed=False,
        fused_qkv={
            f"decoder.layers.self_attention.{name}.{part}": index
            for index, name in enumerate(joined)
            for part in ("kernel", "bias")
        },
    )


GPT2 = Family(
    config=GptConfig,
    model=Gpt,
    decoder=GptDecoder,
    costs=GptCosts,
    training_defaults=functools.partial(adamw_defaults, "language_modeling"),
    text_layout=TextLayout(separator="\nTL;DR:"),
    hub_formats=(
        HubFormat(
            model_type="gpt2",
            default_settings={
                "eos_token_id": 50256,
                "pad_token_id": None,
                "tokenizer_class": "GPT2Tokenizer",
                "is_encoder_decoder": False,
            },
            read_architecture=_read_architecture,
            write_architecture=_write_architecture,
            weight_map=_weight_map,
            tables=_TABLES,
            contradictions=untied_against_flag,
        ),
    ),
)
