"""`t5x-ru data`"""

import argparse
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from t5x_ru.cli import arguments, dedup, inspect
from t5x_ru.cli.arguments import Commands, add_command, local_path, positive
from t5x_ru.errors import UserError
from t5x_ru.io.buckets import locate

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    actions = add_command(commands, "data", "prepare data").add_subparsers(metavar="ACTION", required=True)
    inspect.register(actions)
    dedup.register(actions)

    parser = add_command(
        actions, "cache", "tokenize data into a folder that trains without TensorFlow", cache
    )
    arguments.add_source(parser)
    tokens = parser.add_mutually_exclusive_group()
    tokens.add_argument("--vocab", metavar="FILE", help="the vocabulary (default: the task's own)")
    tokens.add_argument("--init", "--model", metavar="MODEL", help="a model whose vocabulary to use")
    arguments.add_revision(parser)
    parser.add_argument("--prefix", metavar="TEXT", help="put before every document (default: the model's)")
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="may be gs://BUCKET/FOLDER; the same command resumes there",
    )
    parser.add_argument(
        "--text-only", action="store_true", help="for pretraining: every text, and no summaries"
    )
    parser.add_argument(
        "--no-sentences", action="store_true", help="faster, and enough for fine-tuning and span corruption"
    )
    parser.add_argument(
        "--shard", type=_share, default=(0, 1), metavar="I/N", help="build only part I of N, counted from 0"
    )
    arguments.add_beam(parser)

    parser = add_command(actions, "split", "set validation and test rows aside", split)
    parser.add_argument("--data", required=True, metavar="PATH", help=arguments.DATA_HELP)
    parser.add_argument(
        "--held-out",
        type=positive,
        default=1000,
        metavar="N",
        help="of each; at most a tenth (default: 1000)",
    )
    by = parser.add_mutually_exclusive_group()
    by.add_argument("--by-date", metavar="FIELD", help="hold out the latest rows by this field")
    by.add_argument("--by-group", metavar="FIELD", help="keep the rows of each of its values in one split")
    parser.add_argument("--out", required=True, type=local_path, metavar="DIR")
    arguments.add_layout(parser)

    parser = add_command(
        actions, "synthetic", "write synthetic Russian news briefs, for trying things", synthetic
    )
    parser.add_argument("--out", required=True, type=local_path, metavar="DIR")


def cache(options: argparse.Namespace) -> None:
    from t5x_ru.data.building import build
    from t5x_ru.data.cache import MANIFEST_FILE, Contents, TokenCache
    from t5x_ru.data.workers import BeamWorkers
    from t5x_ru.text.tokenizers.vocabulary import Vocabulary

    workers = None if options.beam is None else BeamWorkers(options.beam)
    out, source = locate(options.out), arguments.source_of(options)
    if options.init is None:
        vocabulary, prefix = Vocabulary.load(options.vocab) if options.vocab else source.vocabulary(), ""
    else:
        from t5x_ru.checkpoints.loading import open_start

        saved = open_start(options.init, options.revision, vocabulary=source.vocabulary)
        vocabulary, prefix = saved.vocabulary, saved.prefix
    prefix = prefix if options.prefix is None else options.prefix
    if vocabulary is None:
        raise UserError("Give a vocabulary with --vocab FILE, or a model that has one with --init MODEL.")
    summaries = not options.text_only and (options.target_field is not None or source.has_summaries())
    prefix = prefix if summaries else ""
    sentences = not (options.no_sentences or prefix or (options.task and summaries))
    recipe = source.recipe(vocabulary, Contents(prefix=prefix, summaries=summaries, sentences=sentences))
    if recipe.identity is None and (out / MANIFEST_FILE).is_file():
        raise UserError(
            f"{out} is a finished cache, and the task may have changed since; choose a new folder."
        )
    recipe, (part, parts) = (
        dataclasses.replace(recipe, identity=recipe.identity or options.task),
        options.shard,
    )
    if missing := build(out, recipe, part, parts, workers):
        log.info("This part is built. The cache is whole once the others add the last %d files.", missing)
        return
    splits = TokenCache(out).splits
    _report(
        {name: len(split) for name, split in splits.items()},
        "examples" if summaries else "documents without summaries",
        out,
    )
    if blank := sum(split.total("blank") for split in splits.values()):
        hint = " --text-only keeps all the texts, for pretraining." * summaries
        log.warning("%d rows have no text%s, and are left out.%s", blank, " or no summary" * summaries, hint)


def _share(text: str) -> tuple[int, int]:
    part, _, parts = text.partition("/")
    if not (part.isdecimal() and parts.isdecimal() and int(part) < int(parts)):
        raise argparse.ArgumentTypeError(f"needs I/N with I from 0 to N - 1, as in 0/8, not {text!r}")
    return int(part), int(parts)


def split(options: argparse.Namespace) -> None:
    from t5x_ru.data.holdout import write_splits

    counts = write_splits(
        options.data,
        arguments.layout_of(options),
        options.out.expanduser(),
        options.held_out,
        options.by_date,
        options.by_group,
    )
    _report(counts, "rows", options.out)
    arguments.note_new_encoding(options)


def synthetic(options: argparse.Namespace) -> None:
    from t5x_ru.data.synthetic import write_briefs

    _report(write_briefs(options.out.expanduser()), "synthetic briefs", options.out)


def _report(counts: Mapping[str, int], kind: str, out: Path) -> None:
    log.info(
        "Wrote %s to %s: %s.", kind, out, ", ".join(f"{count} {split}" for split, count in counts.items())
    )
