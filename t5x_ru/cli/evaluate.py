"""`t5x-ru evaluate`"""

import argparse
import json
import logging
from pathlib import Path

from t5x_ru.cli.arguments import MODEL_HELP, Commands, add_command, add_source, positive, source_of
from t5x_ru.cli.generation import add_generation, generator
from t5x_ru.errors import UserError, require_choice

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", "score a model, its saved predictions or a baseline", run)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", metavar="MODEL", help=MODEL_HELP)
    subject.add_argument(
        "--predictions", type=Path, metavar="FILE", help="what summarize printed for the same data"
    )
    subject.add_argument("--baseline", metavar="NAME", help="lead1 or lead3: the document's first sentences")
    add_source(parser)
    parser.add_argument(
        "--split", metavar="NAME", help="default: test, else validation; a lone file is taken whole"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="score only the first N examples")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_generation(parser)


def run(options: argparse.Namespace) -> None:
    from t5x_ru.evaluation.baselines import BASELINES
    from t5x_ru.evaluation.metrics import all_scores
    from t5x_ru.evaluation.predictions import read_predictions

    if options.baseline is not None:
        require_choice("--baseline", options.baseline, BASELINES)
    source = source_of(options)
    pairs = list(source.pairs(options.split))
    scored = [index for index, (_, summary) in enumerate(pairs) if summary]
    if not scored:
        raise UserError(f"{source} has no example with a summary to score against; check the file.")
    if len(scored) < len(pairs):
        log.warning(
            "%d of %d examples have no summary, and are left out.", len(pairs) - len(scored), len(pairs)
        )
    scored = scored[: options.limit]
    texts, references = zip(*(pairs[index] for index in scored), strict=True)

    if options.predictions:
        saved = read_predictions(options.predictions.expanduser(), [text for text, _ in pairs], source.layout)
        predictions = [saved[index] for index in scored]
    elif options.baseline:
        predictions = [BASELINES[options.baseline](text) for text in texts]
    else:
        with generator(options, len(texts), ["source_field", "target_field"]) as generate:
            predictions = [candidates[0].text if candidates else "" for candidates in generate(texts)]

    scores = all_scores(references, predictions)
    if options.json:
        print(json.dumps(scores))
        return
    for name, score in scores.items():
        print(f"{name:14} {score:7.{0 if name == 'examples' else 2}f}")
