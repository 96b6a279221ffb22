"""`t5x-ru data`"""

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path

from t5x_ru.cli import arguments
from t5x_ru.cli.arguments import Commands, add_command, positive

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    actions = add_command(commands, "data", "prepare data").add_subparsers(metavar="ACTION", required=True)

    parser = add_command(
        actions, "cache", "tokenize data into a folder that trains without TensorFlow", cache
    )
    arguments.add_source(parser)
    tokens = parser.add_mutually_exclusive_group(required=True)
    tokens.add_argument("--vocab", metavar="FILE", help="the vocabulary")
    tokens.add_argument("--init", "--model", metavar="MODEL", help="a model whose vocabulary to use")
    arguments.add_revision(parser)
    parser.add_argument("--prefix", metavar="TEXT", help="put before every document (default: the model's)")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")

    parser = add_command(actions, "split", "set validation and test rows aside", split)
    parser.add_argument("--data", required=True, metavar="PATH", help=arguments.DATA_HELP)
    parser.add_argument(
        "--held-out",
        type=positive,
        default=1000,
        metavar="N",
        help="of each; at most a tenth (default: 1000)",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    arguments.add_layout(parser)

    parser = add_command(
        actions, "synthetic", "write synthetic Russian news briefs, for trying things", synthetic
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")


def cache(options: argparse.Namespace) -> None:
    from t5x_ru.text.vocabulary import Vocabulary

    if options.init is None:
        vocabulary, prefix = Vocabulary.load(options.vocab), ""
    else:
        from t5x_ru.opening import open_model

        saved = open_model(options.init, options.revision)
        vocabulary, prefix = saved.vocabulary, saved.prefix
    prefix = prefix if options.prefix is None else options.prefix
    built = arguments.source_of(options).cache(vocabulary, prefix, options.out.expanduser())
    _report({name: len(examples) for name, examples in built.splits.items()}, "examples", options.out)
    if blank := sum(examples.blank for examples in built.splits.values()):
        log.warning("%d rows have no text or no summary, and are left out.", blank)


def split(options: argparse.Namespace) -> None:
    from t5x_ru.text.holdout import write_splits

    counts = write_splits(
        options.data, arguments.layout_of(options), options.out.expanduser(), options.held_out
    )
    _report(counts, "rows", options.out)


def synthetic(options: argparse.Namespace) -> None:
    from t5x_ru.text.synthetic import write_briefs

    _report(write_briefs(options.out.expanduser()), "synthetic briefs", options.out)


def _report(counts: Mapping[str, int], kind: str, out: Path) -> None:
    log.info(
        "Wrote %s to %s: %s.", kind, out, ", ".join(f"{count} {split}" for split, count in counts.items())
    )
