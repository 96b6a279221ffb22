"""`t5x-ru evaluate`"""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5x_ru.buckets import locate
from t5x_ru.cli.arguments import (
    MODEL_HELP,
    Commands,
    add_command,
    add_source,
    local_path,
    positive,
    source_of,
)
from t5x_ru.cli.generation import add_generation, generator, likelihood, load
from t5x_ru.errors import UserError, require_choice

if TYPE_CHECKING:
    from t5x_ru.evaluation.study import Examples, System

log = logging.getLogger(__name__)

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


def run(options: argparse.Namespace) -> None:
    from t5x_ru.evaluation.predictions import read_predictions
    from t5x_ru.evaluation.study import System, figures

    _check(options)
    source = source_of(options)
    pairs = list(source.pairs(options.split))
    examples = _examples(pairs, str(source), options.limit)
    # Files are read first, so that a wrong one is found before any time is spent on a model.
    saved = {
        name: read_predictions(Path(name).expanduser(), pairs, source.layout)
        for kind, name in options.systems
        if kind == "predictions"
    }
    systems = []
    for kind, name in options.systems:
        if kind == "model":
            systems.append(_model(name, examples, options))
        elif kind == "baseline":
            systems.append(examples.baseline(name, options.seed or 0))
        else:
            systems.append(System(name, examples, [saved[name][row] for row in examples.rows]))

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


def _examples(pairs: list[tuple[str, str]], source: str, limit: int | None) -> "Examples":
    from t5x_ru.evaluation.study import Examples

    rows = [index for index, (_, summary) in enumerate(pairs) if summary]
    if not rows:
        raise UserError(f"{source} has no example with a summary to score against; check the file.")
    if len(rows) < len(pairs):
        log.warning(
            "%d of %d examples have no summary, and are left out.", len(pairs) - len(rows), len(pairs)
        )
    return Examples(rows[:limit], *zip(*(pairs[index] for index in rows[:limit]), strict=True))


def _model(name: str, examples: "Examples", options: argparse.Namespace) -> "System":
    from t5x_ru.evaluation.study import System

    model = load(name, options, ["source_field", "target_field"])
    # First, so that a reference that is too long is found before any decoding.
    fit = likelihood(model, options, examples.texts, examples.references)
    with generator(model, options, len(examples.rows)) as generate:
        summaries = [candidates[0].text if candidates else "" for candidates in generate(examples.texts)]
    lines = []
    if options.report:
        from t5x_ru.training.logs import read_log
        from t5x_ru.training.run_folder import RunFolder

        lines = read_log(around[0].path) if (around := RunFolder.around(locate(name))) else []
    return System(name, examples, summaries, log_lines=lines, likelihood=fit)


def _print(found: dict[str, Any], systems: list["System"]) -> None:
    from t5x_ru.text.files import printable

    each = found.get("systems", [found])
    names = [printable(system.name) for system in systems]
    width = max(26, *(len(name) + 2 for name in names))

    def line(label: str, cells: Any) -> None:
        print((f"{label:20}" + "".join(f"{cell:{width}}" for cell in cells)).rstrip())

    line("examples", [f"{found['examples']:6}"])
    line("", names)
    for metric in found["intervals"]:
        line(
            metric,
            ("{:6.2f}  ({:.2f} to {:.2f})".format(one[metric], *one["intervals"][metric]) for one in each),
        )
    print()
    line("", [*names, "reference"])
    for trait in found["reference"]:
        line(trait, (f"{one[trait]:6.2f}" for one in [*each, found["reference"]]))
    if measures := next(filter(None, (system.likelihood for system in systems)), None):
        print("\nPer token, so only for comparing models with the same vocabulary")
        for measure in measures:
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
    from t5x_ru.storage import write_file

    if any(kind == "model" for kind, _ in options.systems):
        from t5x_ru import hosts

        if not hosts.is_first():
            return
    others = [name for name in BASELINES if ("baseline", name) not in options.systems]
    page = render(title, systems, [systems[0].examples.baseline(name, options.seed or 0) for name in others])
    write_file(options.report, page.encode(errors="backslashreplace"))
    log.info("Wrote %s.", options.report)
