"""The Python interface: texts in, summaries out."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from t5x_ru.checkpoints.loading import open_model
from t5x_ru.checkpoints.saved_model import SavedModel
from t5x_ru.data.batch import Example
from t5x_ru.decoding.interface import DecodingStrategy
from t5x_ru.decoding.options import DISTRIBUTION_OPTIONS, DecodingOptions, overruled, resolve_options
from t5x_ru.errors import (
    BlankTextWarning,
    NoticeWarning,
    TruncationWarning,
    UnfinishedWarning,
    UserError,
    require_integer,
    require_number,
)
from t5x_ru.evaluation.likelihood import TokenScores, likelihood_of
from t5x_ru.inference.engine import Generated
from t5x_ru.inference.runner import Runner
from t5x_ru.io.notices import warn
from t5x_ru.io.readers.files import clean_text
from t5x_ru.methods.registry import likelihood_loss
from t5x_ru.models.decoding_form import narrowed
from t5x_ru.models.parameters import assemble
from t5x_ru.ops.backends import AUTO
from t5x_ru.ops.compile_cache import cache_compiled_programs
from t5x_ru.ops.compute import Compute
from t5x_ru.parallel.sharding import DEFAULT_MESH, make_mesh, note_replicated
from t5x_ru.text.tokenizers.beginnings import encode_beginnings, without_prefix
from t5x_ru.text.tokenizers.templates import Tokens

_LEAST = {"min_length", "min_new_tokens"}
_LONG_INPUT = 8192  # tokens


class Candidate(NamedTuple):
    text: str
    score: float  # log-probability over the length penalty
    finished: bool  # False if the length limit cut it short
    tokens: list[int]  # after the start token, and with the end token if one was written


class Prepared(NamedTuple):
    """These are a call's texts, ready to be summarized."""

    options: DecodingOptions
    texts: list[str]  # cleaned
    inputs: list[Tokens | None]  # None for a blank text
    truncated: list[int]  # the length to which each was cut, or 0


class Summarizer:
    """This is a model with its vocabulary and decoding defaults.

    >>> model = Summarizer.load("google-t5/t5-small")
    >>> model.summarize(["A long article ..."], num_beams=4, max_new_tokens=64)
    """

    def __init__(
        self,
        saved: SavedModel,
        dtype: str | None = None,
        mesh: dict[str, int] = DEFAULT_MESH,
        attention: str = AUTO,
    ) -> None:
        cache_compiled_programs()
        devices = make_mesh(mesh)
        compute = Compute.for_inference(devices, dtype, attention)
        note_replicated(devices, saved.config.axis_sizes)
        self.saved, self.runner = load_runner(saved, devices, compute)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike,
        *,
        preset: bool = True,
        revision: str | None = None,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        separator: str | None = None,
        dtype: str | None = None,
        mesh: dict[str, int] = DEFAULT_MESH,
        attention: str = AUTO,
    ) -> "Summarizer":
        """Opens a run folder, one of its checkpoints, a Hugging Face folder or a hub name.

        With `preset`, a published model summarizes as it was meant to: with its prefix, lengths and search.
        Without it, the defaults are exactly those of transformers' `generate`.
        `dtype` is "float32", "bfloat16" or "int8": by default the second on a TPU, or a GPU from Ampere on.
        `src_lang` and `tgt_lang` are mBART's codes, such as "ru_RU"; by default the model's own.
        `separator` is what a GPT reads between a text and its summary.
        `attention` names the back end that reads the texts; by default the fastest that passes its check.
        """
        saved = open_model(os.fspath(model), revision)
        saved = saved.with_preset() if preset else saved
        saved = saved if separator is None else saved.with_separator(separator)
        saved = saved.with_languages(src_lang, tgt_lang) if src_lang or tgt_lang else saved
        return cls(saved, dtype, mesh, attention)

    def summarize(self, texts: Iterable[str], **options: Any) -> list[str]:
        """Returns one summary for each text, in order. Takes the options of `candidates`."""
        if options.get("num_return_sequences") not in (None, 1):
            raise UserError("summarize gives one summary a text; call candidates for several.")
        options["num_return_sequences"] = 1
        found = self.candidates(texts, **options)
        return [candidates[0].text if candidates else "" for candidates in found]

    def candidates(
        self,
        texts: Iterable[str],
        *,
        prefix: str | None = None,
        max_input_tokens: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        progress: Callable[[int], object] = int,
        strategy: type[DecodingStrategy] | None = None,
        **options: Any,
    ) -> list[list[Candidate]]:
        """Returns `num_return_sequences` summaries for each text, best first. A blank text gets none.

        `options` are the fields of `DecodingOptions`. They, `prefix` and `max_input_tokens` default to
        the model's own. A `TruncationWarning` says how many texts were cut, and an `UnfinishedWarning` how
        many summaries. `progress` is called with the number of texts newly done. `strategy` is a
        search of your own.
        """
        _require_batch_size(batch_size)
        work = self.prepare(texts, prefix=prefix, max_input_tokens=max_input_tokens, seed=seed, **options)
        resolved, inputs = work.options, [tokens for tokens in work.inputs if tokens is not None]
        _warn_of_options(resolved, options)
        if blank := len(work.texts) - len(inputs):
            warn(BlankTextWarning(f"{blank} of {len(work.texts)} texts are blank, and get no summary."))
        self._warn_of_inputs(inputs, work.truncated)
        if inputs:
            self.runner.require_capacity(max(map(len, inputs)), resolved, min(batch_size or 1, len(inputs)))
        progress(blank)
        found = iter(self.runner.generate(inputs, resolved, seed, progress, batch_size, strategy))
        results = [
            [self.candidate(text, one, resolved) for one in next(found)] if text else []
            for text in work.texts
        ]
        if unfinished := sum(not candidates[0].finished for candidates in results if candidates):
            warn(UnfinishedWarning(unfinished, len(inputs), resolved.steps))
        return results

    def prepare(
        self,
        texts: Iterable[str],
        *,
        prefix: str | None = None,
        max_input_tokens: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Prepared:
        """Checks the options and encodes the texts, for a caller that runs an engine itself."""
        resolved = self.options(**options)
        require_integer("seed", seed, 0)
        require_number("seed", seed, below=2**32)
        texts, limit = _cleaned("texts", texts), self.input_limit(max_input_tokens)
        filled = [text for text in texts if text]
        if limit > _LONG_INPUT:  # a word is a token or more, and words are counted far sooner
            words = max((len(text.split(maxsplit=limit)) for text in filled), default=1)
            self.runner.require_capacity(min(words, limit), resolved)
        found = iter(zip(*self._inputs(filled, prefix, limit, [resolved.steps] * len(filled)), strict=True))
        pairs = [next(found) if text else (None, 0) for text in texts]
        return Prepared(resolved, texts, [tokens for tokens, _ in pairs], [cut for _, cut in pairs])

    def candidate(self, text: str, generated: Generated, options: DecodingOptions) -> Candidate:
        """Decodes what an engine has written for a text."""
        tokens, score = generated
        forced = len(tokens) == options.steps and options.forced_eos_token_id is not None
        finished = tokens[-1] in options.eos_token_id and not forced
        return Candidate(self.saved.vocabulary.decode(tokens, text), score, finished, tokens)

    def score(self, texts: Iterable[str], summaries: Iterable[str], **options: Any) -> list[float]:
        """Returns the log-probability of each summary, end token included.

        Takes the options of `token_scores`.
        """
        return [sum(scores) for scores in self.token_scores(texts, summaries, **options)]

    def token_scores(
        self, texts: Iterable[str], summaries: Iterable[str], **options: Any
    ) -> list[list[float]]:
        """Returns the log-probability of each token of each summary. Summaries are never cut.

        It takes `prefix`, `max_input_tokens`, `batch_size` and decoding's `DISTRIBUTION_OPTIONS`. A token
        that a sparse model rules out scores minus infinity.
        """
        return [one.log_probability.tolist() for one in self._scores(texts, summaries, **options)]

    def likelihood(self, texts: Iterable[str], summaries: Iterable[str], **options: Any) -> dict[str, float]:
        """Returns, over all the tokens, `perplexity`, `epsilon_perplexity` with its best `epsilon`, and
        `sparsemax_score`. Takes the options of `token_scores`."""
        if not (scores := self._scores(texts, summaries, **options)):
            raise UserError("There are no summaries to measure; give at least one.")
        return likelihood_of(TokenScores.joined(scores), self.saved.config.vocab_size)

    def _scores(
        self,
        texts: Iterable[str],
        summaries: Iterable[str],
        *,
        prefix: str | None = None,
        max_input_tokens: int | None = None,
        batch_size: int | None = None,
        **others: Any,
    ) -> list[TokenScores]:
        if unknown := others.keys() - DISTRIBUTION_OPTIONS:
            raise UserError(
                f"Scoring has no option {min(unknown)}; it takes prefix, max_input_tokens, batch_size and "
                f"{', '.join(DISTRIBUTION_OPTIONS)}."
            )
        loss = likelihood_loss(
            resolve_options(self.saved.decoding, others, self.saved.config.vocab_size).changed
        )
        _require_batch_size(batch_size)
        texts, summaries = _cleaned("texts", texts), _cleaned("summaries", summaries)
        if len(texts) != len(summaries):
            raise UserError(
                f"There are {len(texts)} texts and {len(summaries)} summaries; give one for each."
            )
        vocabulary = self.saved.vocabulary
        targets = [
            vocabulary.templates.targets.around(tokens)
            for tokens in vocabulary.encode_summaries(summaries, texts)
        ]
        for index, tokens in enumerate(targets):
            self.saved.config.require_length(f"The length of summaries[{index}]", len(tokens))
        inputs, truncated = self._inputs(
            texts, prefix, self.input_limit(max_input_tokens), [*map(len, targets)]
        )
        self._warn_of_inputs(inputs, truncated)
        return self.runner.scores([*map(Example, inputs, targets)], batch_size, loss)

    def options(self, /, **given: Any) -> DecodingOptions:
        """The decoding options in force once `given` is laid over the model's own."""
        preset = self.saved.from_preset
        dropped = overruled(given) & preset
        defaults = {name: value for name, value in self.saved.decoding.items() if name not in dropped}
        options = resolve_options(defaults, given, self.saved.config.vocab_size)
        # A preset's least length that is above the caller's limit would leave every summary unfinished.
        if options.min_steps >= options.steps and preset & _LEAST and not given.keys() & _LEAST:
            options = dataclasses.replace(options, min_length=0, min_new_tokens=None)
        self.saved.config.require_options(options, "The limit on new tokens")
        return options

    def input_limit(self, asked: int | None) -> int:
        limit = self.saved.max_input_tokens if asked is None else asked
        require_integer("max_input_tokens", limit, 2)
        self.saved.config.require_length(
            "max_input_tokens", limit, self.saved.vocabulary.templates.inputs.size + 1
        )
        return limit

    def _inputs(
        self, texts: list[str], prefix: str | None, limit: int, written: list[int]
    ) -> tuple[list[Tokens], list[int]]:
        """Encodes the texts, and leaves room for the tokens to be `written` after each."""
        prefix = self.saved.prefix if prefix is None else prefix
        if not isinstance(prefix, str):
            raise UserError(f"prefix must be a string, not {prefix!r}.")
        clean_text(prefix, "prefix")  # refuses what is not text
        template = self.saved.vocabulary.templates.inputs
        beginnings = encode_beginnings(
            self.saved.vocabulary, [without_prefix(text, prefix) for text in texts], prefix, limit
        )
        inputs: list[Tokens] = []
        truncated = []
        for tokens, after in zip(beginnings, written, strict=True):
            capacity = self.saved.config.input_capacity(limit, after)
            self.saved.config.require_length("The room for the text", capacity, template.size + 1)
            inputs.append(
                template.around(tokens if tokens or template.size else [self.saved.config.end_id], capacity)
            )
            truncated.append(capacity * (len(tokens) + template.size > capacity))
        return inputs, truncated

    def _warn_of_inputs(self, inputs: list[Tokens], truncated: list[int]) -> None:
        self.saved.vocabulary.warn_of_unknown(inputs, "texts")
        if cut := list(filter(None, truncated)):
            warn(TruncationWarning(len(cut), len(inputs), max(cut)))


def load_runner(saved: SavedModel, mesh: jax.sharding.Mesh, compute: Compute) -> tuple[SavedModel, Runner]:
    """Reads the weights in the type that they decode in. Also returns the model that was read."""
    convert = functools.partial(narrowed, config=saved.config, compute=compute) if compute.weights else None
    saved, parameters = saved.load(mesh, convert)
    model = assemble(saved.config, parameters)
    del parameters  # the runner frees each weight as it puts it in its decoding form
    return saved, Runner(model, mesh, compute)


def _warn_of_options(options: DecodingOptions, given: Mapping[str, Any]) -> None:
    if not options.do_sample and given.keys() & {"temperature", "top_k", "top_p"}:
        warn(NoticeWarning("temperature, top_k and top_p have no effect without do_sample."))
    if options.min_steps > options.steps:
        warn(
            NoticeWarning(
                f"The least length is above the limit of {options.steps} tokens (max_new_tokens), which wins."
            )
        )


def _require_batch_size(batch_size: int | None) -> None:
    if batch_size is not None:
        require_integer("batch_size", batch_size)


def _cleaned(name: str, texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes):
        raise UserError(f"{name} must be a list of strings; put a single one in brackets.")
    # Iterating a DataFrame or a dictionary would give the names of its columns.
    if isinstance(texts, Mapping) or hasattr(texts, "columns") or hasattr(texts, "column_names"):
        raise UserError(
            f'{name} must be a list of strings, not a table; give one column, as in rows["text"].'
        )
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"{name}[{index}] must be a string, not {text!r:.40}.")
    return [clean_text(text, f"{name}[{index}]") for index, text in enumerate(texts)]
