"""The rows of the table: each one's work, its libraries, and what counts as agreeing."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from t5x_ru.checkpoints.loading import open_start
from t5x_ru.data.batch import Lengths

from benchmarks import work
from benchmarks.work import BART, INPUT_TOKENS, T5_BASE, T5_SMALL, TARGET_TOKENS, Round, Tokens

OURS = "t5x_ru"


@dataclasses.dataclass(frozen=True)
class Setting:
    platform: str
    dtype: str
    data: Path | None
    random: bool
    scratch: Path

    @property
    def device(self) -> str:
        return "cpu" if self.platform == "cpu" else "cuda"

    def has(self, peer: str) -> bool:
        return self.platform != "tpu" and importlib.util.find_spec(peer) is not None


class Case(NamedTuple):
    title: str
    entries: dict[str, "Call"]
    amount: int
    unit: str
    flops: int | None = None  # of the products that the work cannot do without
    repeatable: bool = True  # whether the libraries' outputs should agree


class Call:
    """Names a function without importing its library here, or in another library's process."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def __call__(self) -> Round:
        module, function = self.name.split(".")
        return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*self.arguments)


def decoding(
    setting: Setting,
    name: str,
    count: int,
    beams: int = 4,
    singly: bool = False,
    length: int = work.INPUT_TOKENS,
) -> Case:
    folder, inputs = _inputs(setting, name, count, length)
    job, on_cpu = work.Decoding(folder, setting.dtype, inputs, singly, beams), setting.platform == "cpu"
    entries: dict[str, Call] = {OURS: Call("ours.decoding", job)}
    for dtype in [one for one in ("bfloat16", "int8") if one != setting.dtype]:
        entries[f"{OURS} {dtype}"] = Call("ours.decoding", dataclasses.replace(job, dtype=dtype))
    if setting.has("transformers"):
        entries["transformers"] = Call(
            "peers.transformers_decoding", job, setting.device, 4 if on_cpu else 64
        )
    if setting.has("ctranslate2"):
        # On a CPU, two batches at once, as we run them.
        size, streams = (min(16, count // 2), 2) if on_cpu and not singly else (64, 1)
        for label, dtype in ("CTranslate2", setting.dtype), ("CTranslate2 int8", "int8"):
            entries[label] = Call("peers.ctranslate2_decoding", job, setting.device, size, streams, dtype)
    title = f"{name.partition('/')[2]}, {count} documents" + " one at a time" * singly
    title += ", greedy" if beams == 1 else f", {beams} beams"
    return Case(title, entries, count, "documents")


def finetuning(setting: Setting) -> Case:
    from t5x_ru.data.packing import pack
    from t5x_ru.planning.sizing import fitting_lengths, packing_lengths

    from benchmarks.ours import sizes_of

    rows = 8 if setting.platform == "cpu" else 32
    folder, inputs = _inputs(setting, T5_SMALL, 5 * rows)
    examples, config = work.with_leads(inputs), open_start(folder).config
    sizes = sizes_of(examples)
    lengths = packing_lengths(sizes, fitting_lengths(sizes, 0, config), config, {})
    packed = pack(sizes, lengths)
    steps = len(packed) // rows  # whole ones, as in a run, whose next epoch fills the last
    examples = [examples[index] for row in packed[-steps * rows :] for index in row]
    job = work.Training(folder, setting.dtype, examples, lengths, rows, dropout=0.1)
    tokens = int(sizes_of(examples).sum())
    title = f"Fine-tuning t5-small, {steps} steps, dropout 0.1"
    return Case(title, _trainers(setting, job, steps), tokens, "tokens", _flops(job), repeatable=False)


def pretraining(setting: Setting) -> Case:
    name, rows, steps = (T5_SMALL, 8, 1) if setting.platform == "cpu" else (T5_BASE, 64, 10)
    folder, inputs = _inputs(setting, name, 64)
    examples = work.full_rows(inputs, rows * steps)
    job = work.Training(
        folder, setting.dtype, examples, Lengths(INPUT_TOKENS, TARGET_TOKENS), rows, dropout=0
    )
    title = f"Pretraining {name.partition('/')[2]}, {rows} rows of {INPUT_TOKENS}/{TARGET_TOKENS}"
    return Case(title, _trainers(setting, job, steps), len(examples), "rows", _flops(job))


def launching(setting: Setting) -> Case:
    folder, text = work.model_folder(T5_SMALL, setting.scratch, setting.random), setting.scratch / "text.txt"
    text.write_text(work.documents(setting.data, 1)[0], "utf-8")
    job = work.Launch(folder, setting.dtype, text)
    entries: dict[str, Call] = {OURS: Call("ours.launch", job)}
    if setting.has("transformers"):
        entries["transformers"] = Call("peers.transformers_launch", job, setting.device)
    return Case("t5-small, a whole process for one document", entries, 1, "processes")


CASES: dict[str, Callable[[Setting], Case]] = {
    "batch": lambda setting: decoding(setting, T5_SMALL, 64),
    "single": lambda setting: decoding(setting, T5_SMALL, 16, beams=1, singly=True),
    "flan": lambda setting: decoding(setting, T5_BASE, 32, beams=5, length=600),
    "bart": lambda setting: decoding(setting, BART, 4, beams=1, singly=True),
    "finetune": finetuning,
    "pretrain": pretraining,
    "process": launching,
}


def prepare(name: str, setting: Setting) -> Case:
    return CASES[name](setting)


def decoding_flops(job: work.Decoding, written: list[Tokens]) -> int:
    """Counts the operations as if each search stopped when its best summary ended, which is the earliest
    that it can.
    """
    return sum(
        _row_flops(job.folder, Lengths(len(inputs), job.beams * len(summary))) // 3
        for inputs, summary in zip(job.inputs, written, strict=True)
    )


def _inputs(
    setting: Setting, name: str, count: int, length: int = work.INPUT_TOKENS
) -> tuple[Path, list[Tokens]]:
    folder = work.model_folder(name, setting.scratch, setting.random)
    return folder, work.tokenized(folder, work.documents(setting.data, count), length)


def _trainers(setting: Setting, job: work.Training, steps: int) -> dict[str, Call]:
    entries: dict[str, Call] = {OURS: Call("ours.training", job)}
    parts = 4 if setting.platform == "cpu" else 1
    for label, compiled in ("transformers", False), ("transformers, compiled", True):
        if setting.has("transformers"):
            entries[label] = Call("peers.transformers_training", job, setting.device, steps, parts, compiled)
    return entries


def _flops(job: work.Training) -> int:
    return sum(_row_flops(job.folder, Lengths(*map(len, example))) for example in job.examples)


def _row_flops(folder: Path, lengths: Lengths) -> int:
    from t5x_ru.ops.compute import Compute
    from t5x_ru.planning.workload import Workload

    return Workload(_config(folder), lengths, 1, Compute()).flops()


@functools.cache
def _config(folder: Path) -> Any:

    return open_start(folder).config
