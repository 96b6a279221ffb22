"""A model as found on disk, in a run folder or a Hugging Face folder, before its weights are read."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import jax

from t5x_ru.errors import Damaged
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.interface import Parameters
from t5x_ru.models.parameters import Shapes, parameter_shapes
from t5x_ru.ops.allocator import release_freed_memory
from t5x_ru.ops.devices import is_finite
from t5x_ru.parallel.sharding import host_mesh
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

DEFAULT_SUMMARY_TOKENS, DEFAULT_SUMMARY_BYTES = 128, 1024  # for a model that names no length

Convert = Callable[[str, Callable[[str], jax.Array]], Any]  # takes a parameter's name, and what reads any


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedModel:
    name: str
    config: ModelConfig
    vocabulary: Vocabulary
    read_parameters: Callable[[Shapes], Parameters]  # into the shards that the shapes name
    decoding: dict[str, Any]  # defaults of the decoding options
    prefix: str
    max_input_tokens: int
    dtype: str = "float32"  # of the stored weights; they are always read as float32
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # of a run, for the model card
    # A part that has no weights yet. Its parameters and sizes have names that begin so.
    missing_module: str | None = None
    published: bool = True  # whether its weights go back to a model that was not trained here
    trained_on_key: str | None = None  # under which this machine keeps an export's training record
    preset: dict[str, Any] = dataclasses.field(default_factory=dict)  # how it was meant to summarize
    from_preset: frozenset[str] = frozenset()  # the defaults that have been taken from it
    # The run's other checkpoints, from the next best on, to take this one's place if it is damaged.
    substitutes: tuple["SavedModel", ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "vocabulary", self.vocabulary.for_embedding(self.config.vocab_size, self.name)
        )

    def load(
        self, mesh: jax.sharding.Mesh, convert: Convert | None = None
    ) -> tuple["SavedModel", Parameters]:
        """Reads the weights onto `mesh`, through `convert` if that is given, and checks them.

        Returns:
            The model that was read, which is a substitute if this one is damaged, and its weights.
        """
        shapes, problems = parameter_shapes(self.config, mesh), list[Damaged]()
        # Each host reads its own shards, and so might settle on another checkpoint than the rest.
        for one in [self, *self.substitutes * (jax.process_count() == 1)]:
            try:
                parameters = one._read(shapes, convert)
            except Damaged as error:
                problems.append(error.with_traceback(None))  # which would keep the weights in memory
                parameters = {}
                continue
            for problem in problems:
                log.warning("%s. It is passed over, and %s is used.", problem.cause, one.name)
            own: dict[str, Any] = {
                name: getattr(one, name) for name in ("name", "training", "read_parameters")
            }
            return dataclasses.replace(self, **own, substitutes=()), parameters
        raise problems[0]

    def verified(self) -> "SavedModel":
        """Reads each parameter and keeps none. Returns this model, or its substitute if it is damaged."""
        return self.load(host_mesh(), lambda name, read: read(name).shape)[0]

    def _read(self, shapes: Shapes, convert: Convert | None) -> Parameters:
        """Converts each parameter before it reads the next. The largest come first, while memory is free."""
        if convert is None:
            require_finite(parameters := self.read_parameters(shapes), self.name)
            return parameters

        def read(name: str) -> jax.Array:
            return self._read({name: shapes[name]}, None)[name]

        parameters = {}
        for name in sorted(shapes, key=lambda name: -shapes[name].size):
            parameters[name] = jax.block_until_ready(convert(name, read))
            release_freed_memory()
        return parameters

    def with_preset(self) -> "SavedModel":
        """Returns the model with its preset laid over its defaults, and with room for a whole summary."""
        if self.training:  # a run has the defaults that it was validated with
            return self
        preset = {
            name: value for name, value in self.preset.items() if name not in self.config.refused_options
        }
        layout = {name: preset.pop(name) for name in ("separator", "space_before_summary") if name in preset}
        text_layout = dataclasses.replace(self.vocabulary.spec.text_layout, **layout)
        prefix, longest = preset.pop("prefix", self.prefix), self.config.longest or math.inf
        inputs = int(min(preset.pop("max_input_tokens", self.max_input_tokens), longest))
        decoding = dict(self.decoding)
        for pair in ("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"):
            if preset.keys() & pair:
                decoding = {name: value for name, value in decoding.items() if name not in pair}
        decoding |= preset
        # Old configs spell out transformers' default of 20, which nobody chose.
        if decoding.get("max_length", 20) == 20 and not decoding.get("max_new_tokens"):
            least = decoding.get("min_new_tokens") or decoding.get("min_length") or 0
            tokens = DEFAULT_SUMMARY_BYTES if self.vocabulary.is_bytes else DEFAULT_SUMMARY_TOKENS
            decoding |= self.config.length_option(int(min(tokens + least, longest)))
        elif decoding.get("max_length", 0) > longest:
            decoding["max_length"] = longest + 1
        return dataclasses.replace(
            self,
            vocabulary=self.vocabulary.with_text_layout(text_layout),
            prefix=prefix,
            max_input_tokens=inputs,
            decoding=decoding,
            from_preset=frozenset(preset),
        )

    def with_languages(self, source: str | None, target: str | None) -> "SavedModel":
        """Returns an mBART that reads and writes these languages. None leaves one as it is."""
        vocabulary = self.vocabulary.with_languages(source, target)
        config = dataclasses.replace(self.config, start_id=vocabulary.templates.targets.after[-1])
        opening = structural_decoding(config, vocabulary)
        decoding = {name: value for name, value in self.decoding.items() if name != "forced_bos_token_id"}
        return dataclasses.replace(self, config=config, vocabulary=vocabulary, decoding=decoding | opening)

    def with_separator(self, separator: str) -> "SavedModel":
        return dataclasses.replace(self, vocabulary=self.vocabulary.with_separator(separator))


def require_finite(parameters: Parameters, model: str) -> None:
    """Refuses weights that hold NaN or infinity. A host checks its own shards, and waits for no other."""
    for name, array in parameters.items():
        shards = (shard.data for shard in array.addressable_shards if shard.replica_id == 0)
        if not all(map(is_finite, shards)):
            raise Damaged(
                f"{model} has weights that are not finite (in {name})",
                "use an earlier checkpoint or another copy",
            )


def structural_decoding(config: ModelConfig, vocabulary: Vocabulary) -> dict[str, Any]:
    """Returns the decoding options that make a summary begin and end as training targets do."""
    opening = vocabulary.templates.targets.before
    first = {"forced_bos_token_id": opening[0]} if opening else {}
    # A search would often settle for the unknown word, which stands for so many.
    known = {"bad_words_ids": [[vocabulary.unk_id]]} if vocabulary.extension else {}
    return {"decoder_start_token_id": config.start_id, "eos_token_id": vocabulary.eos_id} | first | known
