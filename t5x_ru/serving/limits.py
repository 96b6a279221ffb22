"""What one request may ask of the server."""

import dataclasses
from typing import Any

from t5x_ru.decoding.options import DecodingOptions

_MOST_IDS, _MOST_BAD_WORDS, _LONGEST_NGRAM = 8, 64, 16  # these set the size of a compiled program


class Refusal(Exception):
    """A request is answered with this HTTP status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class ServerLimits:
    """The server's own default options are always within its limits."""

    input_tokens: int
    new_tokens: int = 256
    beams: int = 8
    queue: int = 256  # documents that are accepted and not yet done
    body_bytes: int = 8 << 20
    kinds: int = 8  # of search that are ever compiled

    def check(self, options: DecodingOptions, defaults: DecodingOptions, input_tokens: int) -> None:
        """Refuses options that would cost more than the limits allow."""
        asked, own = _sizes(options), _sizes(defaults)
        most = {"max_new_tokens": self.new_tokens, "num_beams or num_return_sequences": self.beams}
        most |= {"no_repeat_ngram_size": _LONGEST_NGRAM, "The length of bad_words_ids": _MOST_BAD_WORDS}
        asked["max_input_tokens"], most["max_input_tokens"] = input_tokens, self.input_tokens
        for name, value in asked.items():
            if value > (limit := max(most.get(name, _MOST_IDS), own.get(name, 0))):
                raise Refusal(400, f"{name} is {value}, and this server takes at most {limit}.")


def _sizes(options: DecodingOptions) -> dict[str, int]:
    forced: Any = options.forced_eos_token_id
    lists = [options.eos_token_id, forced if isinstance(forced, tuple) else (), *options.bad_words_ids]
    return {
        "max_new_tokens": options.steps,
        "num_beams or num_return_sequences": options.width,
        "no_repeat_ngram_size": options.no_repeat_ngram_size,
        "The length of bad_words_ids": len(options.bad_words_ids),
        "The length of a list of ids": max(map(len, lists)),
    }
