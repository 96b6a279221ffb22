"""Decoding options, with the names and meanings of transformers' `GenerationConfig`. No JAX here."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from t5x_ru.errors import UserError, require_choice, require_integer, require_number, suggest

MAX_STEPS = 8192
MAX_BEAMS = 1024
_DEFAULT_STEPS = 20
_LEAST_HISTORY, _LEAST_TOP_K = 256, 64  # so that all the usual values have one shape

# Settings of transformers that change its output and that we lack, with the values that do nothing.
_UNIMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"], 1),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"], 0),
    **dict.fromkeys(
        ["min_p", "top_h", "penalty_alpha", "renormalize_logits", "token_healing", "max_time"], 0
    ),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"], ()),
    **dict.fromkeys(
        ["force_words_ids", "constraints", "exponential_decay_length_penalty", "dola_layers"], ()
    ),
    **dict.fromkeys(["watermarking_config", "forced_decoder_ids"], ()),
}


def _option(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    num_beams: int = _option(1, "beams of the search; 1 is greedy")
    max_new_tokens: int | None = _option(None, "most tokens to write, the end token counted")
    min_new_tokens: int | None = _option(None, "fewest tokens to write before the end token")
    max_length: int | None = _option(
        None, "max_new_tokens plus 1 for the start token; that option comes first"
    )
    min_length: int = _option(0, "min_new_tokens plus 1 for the start token; that option comes first")
    length_penalty: float = _option(1.0, "power of the length that divides a score; more favours longer")
    length_normalization: str = _option("transformers", "'t5x' takes (5 + length) / 6 for the length")
    early_stopping: bool | str = _option(False, "when beam search stops: true, false or never")
    no_repeat_ngram_size: int = _option(0, "never repeat a run of this many tokens")
    repetition_penalty: float = _option(1.0, "above 1, discourages tokens already written")
    bad_words_ids: tuple[tuple[int, ...], ...] = _option((), "runs of ids never to write, as [[5], [7, 8]]")
    do_sample: bool = _option(False, "draw tokens at random")
    temperature: float = _option(1.0, "divides the logits when sampling")
    top_k: int = _option(50, "sample among this many likeliest tokens; 0 for all")
    top_p: float = _option(1.0, "sample among the likeliest tokens that make up this probability")
    num_return_sequences: int = _option(1, "candidates for each document")
    forced_bos_token_id: int | None = _option(None, "id that is written first")
    forced_eos_token_id: int | tuple[int, ...] | None = _option(
        None, "id that is written last when the length runs out, or a list to choose from"
    )
    decoder_start_token_id: int = _option(0, "id that the decoder starts from")
    eos_token_id: tuple[int, ...] = _option((1,), "id, or list of ids, that ends a summary")
    entmax_alpha: float = _option(1.0, "above 1, entmax in place of softmax: 1.5, or 2 for sparsemax")
    uid_greedy: float = _option(0.0, "weight of the squared gaps to each step's least surprisal")
    uid_variance: float = _option(0.0, "weight of the variance of the surprisals")
    uid_local_consistency: float = _option(0.0, "weight of the mean squared change in surprisal")
    uid_max: float = _option(0.0, "weight of the largest surprisal")
    uid_squared: float = _option(0.0, "weight of the squared surprisals")

    def __post_init__(self) -> None:
        least = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1, "max_length": 2}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                require_integer(field.name, value, least.get(field.name, 0))
        require_number("length_penalty", self.length_penalty, -10, 10)
        require_number("repetition_penalty", self.repetition_penalty, 1e-6)
        require_choice("length_normalization", self.length_normalization, ["transformers", "t5x"])
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise UserError(f"early_stopping must be true, false or 'never', not {self.early_stopping!r}.")
        if not isinstance(self.do_sample, bool):
            raise UserError(f"do_sample must be true or false, not {self.do_sample!r}.")
        require_number("temperature", self.temperature, 1e-6 if self.do_sample else 0)
        require_number("top_p", self.top_p)
        if self.top_p > 1:
            raise UserError(f"top_p is a probability, so at most 1, not {self.top_p}.")
        if self.num_return_sequences > self.num_beams and not (self.do_sample and self.num_beams == 1):
            remedy = "raise num_beams" + ", or set it to 1 to sample each on its own" * self.do_sample
            raise UserError(f"{self.num_return_sequences} candidates need as many beams; {remedy}.")
        require_alpha("entmax_alpha", self.entmax_alpha)
        for name in _REGULARISERS:
            require_number(name, getattr(self, name), below=1e6)
        if self.regularisers and self.do_sample:
            raise UserError(f"{min(self.regularisers)} guides a search; leave it out, or do_sample.")
        if self.steps > MAX_STEPS or self.width > MAX_BEAMS:
            raise UserError(f"The limits are {MAX_STEPS} new tokens and {MAX_BEAMS} beams; ask for fewer.")

    @property
    def steps(self) -> int:
        """Returns the most tokens to write."""
        return self.max_new_tokens or (self.max_length - 1 if self.max_length else _DEFAULT_STEPS)

    @property
    def min_steps(self) -> int:
        return self.min_length - 1 if self.min_new_tokens is None else self.min_new_tokens

    @property
    def width(self) -> int:
        """Returns the sequences that grow side by side for each document."""
        return max(self.num_beams, self.num_return_sequences)

    @property
    def is_sparse(self) -> bool:
        """Tells whether the model's distribution gives some tokens a probability of 0."""
        return self.entmax_alpha != 1

    @property
    def regularisers(self) -> dict[str, float]:
        """Returns the weights that are not 0."""
        return {name: weight for name in _REGULARISERS if (weight := getattr(self, name))}

    @property
    def changed(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults."""
        return {
            name: value
            for name in OPTION_NAMES
            if (value := getattr(self, name)) != getattr(type(self), name)
        }

    @property
    def own(self) -> dict[str, Any]:
        """Returns the options in force that transformers lacks."""
        names = ("length_normalization", "entmax_alpha", *_REGULARISERS)
        return {name: value for name, value in self.changed.items() if name in names}

    @property
    def shape(self) -> "DecodingOptions":
        """Returns the options that shape a compiled search. Searches of one shape can share a batch.

        The others are values for each row. Here they only say whether their rule runs, or give a bound.
        """
        weights: dict[str, Any] = dict.fromkeys(self.regularisers, 1.0)
        return dataclasses.replace(
            self,
            max_new_tokens=max(next_power_of_two(self.steps), _LEAST_HISTORY),
            min_new_tokens=None,
            max_length=None,
            min_length=0,
            length_penalty=1.0,
            repetition_penalty=1.0 + (self.repetition_penalty != 1),
            temperature=1.0,
            top_k=max(next_power_of_two(self.top_k), _LEAST_TOP_K) if self.do_sample and self.top_k else 0,
            top_p=0.5 if self.do_sample and self.top_p != 1 else 1.0,
            num_return_sequences=self.width,
            **weights,
        )


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(DecodingOptions))
# These say which distribution a model gives. Training has a setting of each name, and scoring follows them.
DISTRIBUTION_OPTIONS = ("entmax_alpha",)
_REGULARISERS = tuple(name for name in OPTION_NAMES if name.startswith("uid_"))


def next_power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def require_alpha(name: str, value: Any) -> None:
    require_number(name, value)
    if not 1 <= value <= 2:
        raise UserError(f"{name} must be from 1 (softmax) to 2 (sparsemax), not {value!r}.")


def resolve_options(
    defaults: Mapping[str, Any], given: Mapping[str, Any], vocab_size: int
) -> DecodingOptions:
    """Returns the caller's options over a model's own.

    As in transformers, None switches a model's setting off.
    """
    for name in given:
        if name in _UNIMPLEMENTED:
            raise UserError(f"The decoding option {name} is not implemented; leave it out.")
        if name not in OPTION_NAMES:
            raise UserError(f"There is no decoding option {name!r}; {suggest(name, OPTION_NAMES)}")
    values = {name: value for name, value in {**defaults, **given}.items() if value is not None}
    values = {name: defaults[name] for name in ("decoder_start_token_id", "eos_token_id")} | values

    def token_ids(name: str, ids: Any) -> tuple[int, ...]:
        if not isinstance(ids, list | tuple) or not ids:
            raise UserError(f"{name} needs a list of token ids, like [5, 6], where it has {ids!r}.")
        if strays := [token for token in ids if type(token) is not int or not 0 <= token < vocab_size]:
            raise UserError(
                f"{name} holds {strays[0]!r}; this model's token ids run from 0 to {vocab_size - 1}."
            )
        return tuple(ids)

    for name in {"decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"} & values.keys():
        if name == "forced_eos_token_id" and isinstance(values[name], list | tuple):
            values[name] = token_ids(name, values[name])
        else:
            token_ids(name, [values[name]])
    ends, words = values["eos_token_id"], values.get("bad_words_ids", ())
    values["eos_token_id"] = token_ids("eos_token_id", [ends] if isinstance(ends, int) else ends)
    words = words if isinstance(words, list | tuple) else [words]
    values["bad_words_ids"] = tuple(token_ids("bad_words_ids", word) for word in words)
    if values.get("entmax_alpha", 1) != 1:  # it cuts the tail by itself
        values.setdefault("top_k", 0)
    return DecodingOptions(**values)


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sorts a model's stored settings into the options that we follow and those that we would miss."""
    followed = {name: value for name, value in settings.items() if name in OPTION_NAMES and value is not None}
    missed = {
        name: value
        for name, value in settings.items()
        if name in _UNIMPLEMENTED and value not in (None, [], _UNIMPLEMENTED[name])
    }
    return followed, missed


def overruled(given: Collection[str]) -> set[str]:
    """Returns the defaults to drop, because they would come before a `max_length` or `min_length` given."""
    return {f"{bound}_new_tokens" for bound in ("max", "min") if f"{bound}_length" in given}
