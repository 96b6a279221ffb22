"""A model as found on disk, in a run folder or a Hugging Face folder, before its weights are read."""

import dataclasses
from collections.abc import Callable
from typing import Any

from t5x_ru.errors import UserError
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import Parameters, Shapes
from t5x_ru.text.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedModel:
    name: str
    config: ModelConfig
    vocabulary: Vocabulary
    read_parameters: Callable[[Shapes], Parameters]  # into the shards that the shapes name
    decoding: dict[str, Any]  # defaults of the decoding options
    prefix: str
    max_input_tokens: int
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # of a run, for the model card

    def __post_init__(self) -> None:
        if self.vocabulary.rows_needed > self.config.vocab_size:
            raise UserError(
                f"{self.name}: the tokenizer has {self.vocabulary.rows_needed} ids and the model only "
                f"{self.config.vocab_size}; use the tokenizer files that it was trained with."
            )
