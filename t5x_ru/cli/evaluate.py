"""`t5x-ru evaluate`"""

import argparse
import copy
import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5x_ru.cli.arguments import (
    MODEL_HELP,
    Commands,
    add_command,
    add_source,
    local_path,
    positive,
    source_of,
)
from t5x_ru.cli.generation import add_generation, add_model_options, generator, likelihood, load, settings_of
from t5x_ru.decoding.options import overruled
from t5x_ru.errors import UserError, require_choice
from t5x_ru.io.buckets import locate
from t5x_ru.io.notices import naming, printable

if TYPE_CHECKING:
    from t5x_ru.checkpoints.run_folder import RunFolder
    from t5x_ru.data.sources import Source
    from t5x_ru.evaluation.comparison import Examples, System

log = logging.getLogger(__name__)

FOR_FLAG = "--for"
_FEW_EXAMPLES = 30


class _Enter(argparse.Action):
    """Keeps systems of every kind in the order given, since the first is compared with the others."""

    def __call__(self, parser: Any, options: argparse.Namespace, names: Any, flag: str | None = None) -> None:
        options.systems = [*options.systems, *((self.dest, name) for name in names)]


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "evaluate", "score and compare models, saved predictions and baselines", run
    )
    parser.set_defaults(systems=[])
    group = parser.add_argument_group(
        "what to score", "Give one or more. The first is compared with the rest."
    )
    for flag, kind, purpose in (
        ("--model", "MODEL", MODEL_HELP),
        ("--predictions", "FILE", "what summarize printed for the same data"),
        ("--baseline", "NAME", "lead1, lead3, random3 or oracle"),
    ):
        group.add_argument(flag, nargs="+", action=_Enter, metavar=kind, help=purpose)
    add_source(parser)
    parser.add_argument(
        "--split", metavar="NAME", help="default: test, else validation; a lone file is taken whole"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="score only the first N examples")
    parser.add_argument(
        "--likelihood", action="store_true", help="also give a model's perplexities and sparsemax score"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--report",
        type=local_path,
        metavar="FILE.html",
        help="also write a page of scores, curves and examples",
    )
    add_generation(parser)
    parser.add_argument(
        FOR_FLAG,
        metavar="MODEL",
        help="the flags of running and decoding after this apply to that model alone",
    )


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Takes out the flags that follow each `--for MODEL` and say how that model runs."""
    if "evaluate" not in arguments[:1]:
        return list(arguments), {}
    scoped = _model_parser()._option_string_actions
    others: list[str] = []
    overrides: dict[str, list[str]] = {}
    own, words = None, iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == FOR_FLAG:
            own = overrides.setdefault(value if equals else next(words, ""), [])
        elif own is not None and flag in scoped:
            own += [word, *itertools.islice(words, 0 if equals or scoped[flag].nargs == 0 else 1)]
        elif own is not None and flag in ("--source-field", "--target-field", "--encoding"):
            raise UserError(f"{flag} is the same for every model; put it before {FOR_FLAG}.")
        else:
            others.append(word)
    return others, overrides


def _model_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_model_options(parser)
    return parser


def run(options: argparse.Namespace) -> None:
    from t5x_ru.evaluation.comparison import System, figures
    from t5x_ru.evaluation.predictions import read_predictions
    from t5x_ru.evaluation.selection import select_examples
    from t5x_ru.io.readers.splits import TRAIN, split_named

    _check(options)
    models = {name: _options_for(name, options) for kind, name in options.systems if kind == "model"}
    runs = {name: folder for name in models if (folder := _run_of(name))}
    source = _with_fields_of(runs, source_of(options), options)
    rows, saved = source.examples(options.split), {}
    # Files are read first, so that a wrong one is found before any time is spent on a model.
    if files := [name for kind, name in options.systems if kind == "predictions"]:
        rows = iter(whole := list(rows))
        pairs = [(text, next(iter(references), "")) for text, references in whole]
        saved = {name: read_predictions(Path(name).expanduser(), pairs, source.layout) for name in files}
    trained_on = {}
    if models and split_named(options.split or "") != TRAIN:
        from t5x_ru.checkpoints.trained_on import read_trained_on

        trained_on = {name: hashes for name in models if len(hashes := read_trained_on(name))}
    examples = select_examples(rows, str(source), trained_on, options.limit)
    systems = []
    for kind, name in options.systems:
        if kind == "model":
            with naming(name if len(models) > 1 else None):
                systems.append(_model(name, runs.get(name), examples, models[name], len(models) > 1))
        elif kind == "baseline":
            systems.append(examples.baseline(name, options.seed or 0))
        else:
            systems.append(System(name, examples, [saved[name][row] for row in examples.rows]))
    if of_task := source.metrics(options.split):
        pairs = list(zip(examples.texts, examples.first_references, strict=True))
        systems = [dataclasses.replace(one, task_metrics=of_task(pairs, one.summaries)) for one in systems]

    found = figures(systems)
    if options.json:
        print(json.dumps(found, ensure_ascii=False))
    else:
        _print(found, systems)
    if len(systems) > 1 and len(examples.rows) < _FEW_EXAMPLES:
        log.warning("With fewer than %d examples, intervals and p-values are too hopeful.", _FEW_EXAMPLES)
    if options.report:
        _write_report(f"{source}, {options.split}" if options.split else str(source), systems, options)


def _check(options: argparse.Namespace) -> None:
    from t5x_ru.evaluation.baselines import BASELINES

    if not options.systems:
        raise UserError("Say what to score with --model, --predictions or --baseline.")
    if options.likelihood and all(kind != "model" for kind, _ in options.systems):
        raise UserError("--likelihood measures a model; give --model, or leave it out.")
    for name in options.overrides:
        if ("model", name) not in options.systems:
            raise UserError(
                f"{FOR_FLAG} {name} names none of the models; write it as it stands after --model."
            )
    for kind, name in options.systems:
        if kind == "baseline":
            require_choice("--baseline", name, BASELINES)
    if options.report:
        page = options.report = options.report.expanduser()
        if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
            raise UserError(f"--report names the page to write, like report.html, not {page}.")
        folder = next(parent for parent in page.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"{folder} is not a folder that can be written to; choose another --report.")


def _options_for(name: str, options: argparse.Namespace) -> argparse.Namespace:
    own, flags = copy.copy(options), options.overrides.get(name, [])
    for default in overruled([flag.partition("=")[0].removeprefix("--").replace("-", "_") for flag in flags]):
        vars(own).pop(default, None)
    try:
        return _model_parser().parse_args(flags, own)
    except argparse.ArgumentError as error:
        raise UserError(f"After {FOR_FLAG} {name}, {error}; see `t5x-ru evaluate --help`.") from None


def _run_of(model: str) -> "RunFolder | None":
    from t5x_ru.checkpoints.run_folder import RunFolder

    return around[0] if (around := RunFolder.around(locate(model))) else None


def _with_fields_of(runs: dict[str, "RunFolder"], source: "Source", options: argparse.Namespace) -> "Source":
    """Reads the fields that the runs were fine-tuned on, where the data has them and no flag names others."""
    manifests = [one for folder in runs.values() if (one := folder.manifest()).command == "finetune"]
    for field in "source_field", "target_field":
        flag, default = "--" + field.replace("_", "-"), getattr(source.layout, field)
        trained = {one.settings[field.upper()] for one in manifests}
        if getattr(options, field) is not None or trained <= {default}:
            continue
        held: dict[str, Source] = {}
        for name in sorted(trained):
            reading = dataclasses.replace(source, layout=dataclasses.replace(source.layout, **{field: name}))
            held |= {name: reading} if reading.has_field(name, options.split) else {}
        if len(held) > 1:
            both = " and ".join(map(repr, held))
            raise UserError(f"The models were trained on different fields, {both}; choose with {flag}.")
        if held and default not in held:
            name, source = held.popitem()
            log.info("Reading the field %r, which the model was trained on (%s).", name, flag)
    return source


def _model(
    name: str, folder: "RunFolder | None", examples: "Examples", options: argparse.Namespace, compared: bool
) -> "System":
    from t5x_ru.evaluation.comparison import System
    from t5x_ru.training.logs import read_log

    model = load(name, options)
    settings = settings_of(model, options)
    if compared:
        shown = (settings[key] for key in ("prefix", "max_input_tokens", "max_new_tokens", "num_beams"))
        log.info(
            "It runs with the prefix %r, reads %d tokens and writes up to %d, with --num-beams %d.", *shown
        )
        if folder and settings["prefix"] != model.saved.prefix:
            log.warning(
                "It was trained with the prefix %r; %s MODEL gives a flag to one model.",
                model.saved.prefix,
                FOR_FLAG,
            )
    # First, so that a reference that is too long is found before any decoding.
    fit = likelihood(model, options, examples.texts, examples.first_references)
    with generator(model, options, len(examples.rows)) as generate:
        summaries = [candidates[0].text if candidates else "" for candidates in generate(examples.texts)]
    lines = read_log(folder.path) if folder and options.report else []
    return System(name, examples, summaries, log_lines=lines, likelihood=fit, settings=settings)


def _print(found: dict[str, Any], systems: list["System"]) -> None:
    each = found.get("systems", [found])
    names = [printable(system.name) for system in systems]
    width = max(26, *(len(name) + 2 for name in names))

    def line(label: str, cells: Any) -> None:
        print((f"{label:20}" + "".join(f"{cell:{width}}" for cell in cells)).rstrip())

    line("examples", [f"{found['examples']:6}"])
    if found["trained_on"]:
        line("left out, trained on", [f"{found['trained_on']:6}"])
    line("", names)
    for metric in found["intervals"]:
        line(
            metric,
            ("{:6.2f}  ({:.2f} to {:.2f})".format(one[metric], *one["intervals"][metric]) for one in each),
        )
    for metric in systems[0].task_metrics:
        line(metric, (f"{system.task_metrics.get(metric, float('nan')):6.2f}" for system in systems))
    print()
    line("", [*names, "reference"])
    for statistic in found["reference"]:
        line(statistic, (f"{one[statistic]:6.2f}" for one in [*each, found["reference"]]))
    if likelihoods := next(filter(None, (system.likelihood for system in systems)), None):
        print("\nPer token, so only for comparing models with the same vocabulary")
        for measure in likelihoods:
            line(
                measure,
                (f"{system.likelihood[measure]:6.4g}" if system.likelihood else "" for system in systems),
            )
    for comparison, other in zip(found.get("comparisons", ()), names[1:], strict=True):
        print(f"\n{names[0]} minus {other}")
        for metric in "rouge1", "rouge2", "rougeL", "bleu", "chrf":
            difference, interval, p_value = comparison[metric].values()
            verdict = "within the noise" if p_value >= 0.05 else "better" if difference > 0 else "worse"
            print(
                f"{metric:20}{difference:+6.2f}  ({interval[0]:+.2f} to {interval[1]:+.2f})  "
                f"p = {p_value:.3f}, {verdict}"
            )


def _write_report(title: str, systems: list["System"], options: argparse.Namespace) -> None:
    from t5x_ru.evaluation.baselines import BASELINES
    from t5x_ru.evaluation.report import render
    from t5x_ru.io.storage import write_file

    if any(kind == "model" for kind, _ in options.systems):
        from t5x_ru.parallel import hosts

        if not hosts.is_first():
            return
    others = [name for name in BASELINES if ("baseline", name) not in options.systems]
    page = render(title, systems, [systems[0].examples.baseline(name, options.seed or 0) for name in others])
    write_file(options.report, page.encode(errors="backslashreplace"))
    log.info("Wrote %s.", options.report)
