"""The settings of a run. Each, in capitals, is a gin macro; gin/runs/finetune.gin explains them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from t5x_ru.data.batch import Lengths
from t5x_ru.data.objectives import OBJECTIVES, make_objective
from t5x_ru.decoding.options import DISTRIBUTION_OPTIONS, require_alpha
from t5x_ru.errors import UserError, require_choice, require_integer, require_number
from t5x_ru.io.readers.rows import TableLayout
from t5x_ru.ops.backends import AUTO, BACKENDS
from t5x_ru.ops.compute import REMAT_CHOICES
from t5x_ru.planning.workload import StepChoices
from t5x_ru.training.optimizers import OPTAX, RULES
from t5x_ru.training.schedules import SCHEDULES, Schedule
from t5x_ru.training.trackers import TRACKERS

Check = Callable[[str, Any], None]

SUMMARIES = "summaries"  # in place of an objective: the data's own targets
MAX_LENGTH = 1 << 16
# Giving one of a pair withdraws the other from every earlier layer of settings.
_ALTERNATIVES = [
    ("DATA", "MIXTURE_OR_TASK_NAME"),
    ("TRAIN_STEPS", "EPOCHS"),
    ("VOCABULARY", "INITIAL_CHECKPOINT_PATH"),
]
JOINED = ("TASK_FEATURE_LENGTHS", "DECODING")  # a later layer changes only the keys that it has


def _kind(kind: type, example: str) -> Check:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, kind):
            raise UserError(f"{name} must be {example}, not {value!r}.")

    return check


def _names(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise UserError(f"{name} must be a list of names like ['my_tasks'], not {value!r}.")


def _path(name: str, value: Any) -> None:
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{name} must be a path or a name in quotes, not {value!r}.")


def _lengths(name: str, value: Any) -> None:
    _kind(dict, "like {'inputs': 512, 'targets': 114}")(name, value)
    for feature, length in value.items():
        require_choice(f"A key of {name}", feature, Lengths._fields)
        require_integer(f"{name}[{feature!r}]", length, 2)
        require_number(f"{name}[{feature!r}]", length, below=MAX_LENGTH + 1)


def _mixture(name: str, value: Any) -> None:
    if (
        not isinstance(value, list | tuple)
        or not value
        or not all(isinstance(entry, dict) for entry in value)
    ):
        raise UserError(f"{name} must be a list like [{{'data': 'news/', 'rate': 3}}, ...], not {value!r}.")
    shared = ["data", "source_field", "target_field", "encoding", "task_dir", "max_shards"]
    checks = {key: _CHECKS[key.upper()] for key in shared}
    checks |= {
        "task": _path,
        "rate": functools.partial(require_number, minimum=1e-9),
        "objective": _objective,
    }
    for key, setting in (item for entry in value for item in entry.items()):
        require_choice(f"A key in {name}", key, checks)
        checks[key](f"{key!r} in {name}", setting)


def _objective(name: str, value: Any) -> None:
    if isinstance(value, dict):
        make_objective(value)
    else:
        require_choice(name, value, [*OBJECTIVES, SUMMARIES])


def _ranges(name: str, value: Any) -> None:
    def is_range(pair: Any) -> bool:
        return isinstance(pair, list | tuple) and [*map(type, pair)] == [int, int] and 1 <= pair[0] <= pair[1]

    if not isinstance(value, list | tuple) or not all(map(is_range, value)):
        raise UserError(f"{name} must list first and last batches, like [(1200, 1400)], not {value!r}.")


def _optimizer(name: str, value: Any) -> None:
    if value != OPTAX:
        require_choice(name, value, RULES)


def _betas(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise UserError(f"{name} must be a pair like [0.9, 0.98], not {value!r}.")
    for beta in value:
        require_number(name, beta, below=1)


def _patterns(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise UserError(f"{name} must be a list of parameters' names like ['encoder'], not {value!r}.")


def _trackers(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple):
        raise UserError(f"{name} must be a list like ['wandb'], not {value!r}.")
    for tracker in value:
        require_choice(f"An item of {name}", tracker, TRACKERS)


def _seed(name: str, value: Any) -> None:
    require_integer(name, value, 0)
    require_number(name, value, below=2**32)


def _one_of(*known: str) -> Check:
    return functools.partial(require_choice, known=known)


def _setting(check: Check, fixed: bool = False, of: str | None = None) -> Any:
    """Declares a setting.

    Args:
        check: Refuses a wrong value.
        fixed: Whether a run must resume with the same value, as another would change its batches or updates.
        of: "method" or "optimizer", if a caller's own would leave the setting without effect.
    """
    return dataclasses.field(default=None, metadata={"check": check, "fixed": fixed, "of": of})


_text = _kind(str, "text in quotes")
_count = functools.partial(require_integer, minimum=0)
_share = functools.partial(require_number, below=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """These are a run's settings, or one layer of them: the defaults, those stored, or those given.

    A field is None until some layer sets it, or the run derives it. Nothing changes a `Settings` in place.
    """

    model_dir: str = _setting(_path)
    data: str | None = _setting(_path)
    mixture_or_task_name: str | None = _setting(_path)
    task_dir: str | None = _setting(_path)
    max_shards: int | None = _setting(require_integer)
    mixture: list[dict[str, Any]] | None = _setting(_mixture)
    objective: str | None = _setting(_one_of(*OBJECTIVES), fixed=True)
    module_imports: list[str] = _setting(_names)
    source_field: str = _setting(_text)
    target_field: str = _setting(_text)
    encoding: str | None = _setting(_text)
    prefix: str = _setting(_text, fixed=True)
    task_feature_lengths: dict[str, int] = _setting(_lengths, fixed=True)
    pack: bool = _setting(_kind(bool, "True or False"), fixed=True)
    vocabulary: str | None = _setting(_path)
    initial_checkpoint_path: str | None = _setting(_path)
    revision: str | None = _setting(_path, fixed=True)
    src_lang: str | None = _setting(_text, fixed=True)
    tgt_lang: str | None = _setting(_text, fixed=True)
    separator: str | None = _setting(_text, fixed=True)
    train_steps: int = _setting(require_integer)
    epochs: float | None = _setting(functools.partial(require_number, minimum=1e-9))
    skip_batches: list[list[int]] = _setting(_ranges)
    batch_size: int = _setting(require_integer, fixed=True)
    num_microbatches: int = _setting(require_integer)
    num_workers: int | None = _setting(_count)
    mesh: dict[str, int] = _setting(_kind(dict, "like {'data': -1, 'fsdp': 1, 'tensor': 1}"))
    remat: str = _setting(_one_of(*REMAT_CHOICES))
    dtype: str | None = _setting(_one_of("float32", "bfloat16"))
    attention: str = _setting(_one_of(AUTO, *BACKENDS))
    unroll: bool | None = _setting(_kind(bool, "True or False"))
    optimizer: str = _setting(_optimizer, fixed=True)
    adam_betas: list[float] | None = _setting(_betas, of="optimizer")
    freeze: list[str] | None = _setting(_patterns, fixed=True)
    learning_rate: float = _setting(require_number, of="optimizer")
    schedule: str = _setting(_one_of(*SCHEDULES), of="optimizer")
    warmup_steps: int = _setting(_count, of="optimizer")
    decay_steps: int = _setting(require_integer, of="optimizer")
    schedule_offset: int | None = _setting(_kind(int, "a whole number"), of="optimizer")
    final_rate_fraction: float = _setting(_share, of="optimizer")
    encoder_optimizer: str | None = _setting(_one_of(*RULES), fixed=True, of="optimizer")
    encoder_learning_rate: float | None = _setting(require_number, of="optimizer")
    encoder_warmup_steps: int | None = _setting(_count, of="optimizer")
    weight_decay: float = _setting(require_number, of="optimizer")
    max_gradient_norm: float = _setting(require_number)
    label_smoothing: float = _setting(_share, of="method")
    entmax_alpha: float | None = _setting(require_alpha, fixed=True, of="method")
    z_loss: float = _setting(require_number, of="method")
    dropout_rate: float | None = _setting(_share)
    random_seed: int = _setting(_seed, fixed=True)
    log_period: int = _setting(require_integer)
    report_to: list[str] | None = _setting(_trackers)
    eval_period: int = _setting(_count)
    eval_examples: int = _setting(require_integer)
    best_metric: str = _setting(_text)  # validation checks it, since a caller may add metrics
    early_stopping_patience: int | None = _setting(require_integer)
    decoding: dict[str, Any] = _setting(_kind(dict, "like {'num_beams': 4}"))
    checkpoint_period: int = _setting(require_integer)
    keep_period: int = _setting(_count)

    @classmethod
    def from_macros(cls, macros: Mapping[str, Any]) -> "Settings":
        return cls(**{name.lower(): macros.get(name) for name in MACRO_NAMES})  # type: ignore[arg-type]

    def macros(self, **having: object) -> dict[str, Any]:
        """Returns the values that are set, by macro. `having` chooses them by the arguments of `_setting`."""
        return {
            field.name.upper(): value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not None and having.items() <= field.metadata.items()
        }

    def check(self) -> None:
        """Refuses a wrong value, and two settings that exclude each other."""
        for name, value in (macros := self.macros()).items():
            _CHECKS[name](name, value)
        for first, second in _ALTERNATIVES:
            if first in macros and second in macros:
                raise UserError(f"Both {first} and {second} are set; keep one.")

    def replace(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)

    def with_defaults(self, **defaults: Any) -> "Settings":
        """Returns these settings with each default in the place of a None."""
        return self.replace(
            **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    @property
    def table_layout(self) -> TableLayout:
        return TableLayout(self.source_field, self.target_field, self.encoding)

    @property
    def distribution(self) -> dict[str, Any]:
        """Returns the decoding options that these settings train a model for."""
        return {name: value for name in DISTRIBUTION_OPTIONS if (value := getattr(self, name)) is not None}

    @property
    def step_choices(self) -> StepChoices:
        return StepChoices(self.attention, self.num_microbatches, self.remat, self.unroll, self.train_steps)

    @property
    def rates(self) -> Schedule:
        return Schedule(
            self.schedule,
            self.learning_rate,
            self.warmup_steps,
            self.decay_steps,
            self.final_rate_fraction,
            self.schedule_offset or 0,
        )

    @property
    def encoder_rates(self) -> Schedule:
        own: dict[str, Any] = {"peak": self.encoder_learning_rate, "warmup_steps": self.encoder_warmup_steps}
        return dataclasses.replace(
            self.rates, **{name: value for name, value in own.items() if value is not None}
        )


_CHECKS: dict[str, Check] = {
    field.name.upper(): field.metadata["check"] for field in dataclasses.fields(Settings)
}
MACRO_NAMES = tuple(_CHECKS)


def overlay(*layers: Settings) -> Settings:
    """Lays each layer over those before it."""
    merged: dict[str, Any] = {}
    for layer in map(Settings.macros, layers):
        withdrawn = {name for pair in _ALTERNATIVES if layer.keys() & pair for name in pair}
        both = [
            name
            for name in JOINED
            if isinstance(merged.get(name), dict) and isinstance(layer.get(name), dict)
        ]
        joined = {name: merged[name] | layer[name] for name in both}
        merged = {name: value for name, value in merged.items() if name not in withdrawn} | layer | joined
    return Settings.from_macros(merged)
