"""Flags that several commands share."""

import argparse
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5x_ru.io.buckets import is_address

if TYPE_CHECKING:
    from t5x_ru.data.sources import Source
    from t5x_ru.io.readers.rows import TableLayout

Commands = Any  # what `add_subparsers` returns; argparse gives it no public name
MODEL_HELP = "a run folder, one of its checkpoints, a Hugging Face folder or a hub name"
DATA_HELP = (
    "a table (JSON, CSV, Excel, Parquet), a quoted glob, or a folder: of train, validation and test files, "
    "or of texts and their summaries"
)


def add_command(commands: Commands, name: str, purpose: str, run: Any = None) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
    parser.set_defaults(run=run)
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    return 0 if text == "0" else positive(text)


def local_path(text: str) -> Path:
    if is_address(text):
        raise argparse.ArgumentTypeError(f"needs a local path, not {text}; copy it afterwards")
    return Path(text)


def add_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source-field", metavar="NAME", help="the field with the document (default: text)")
    parser.add_argument(
        "--target-field", metavar="NAME", help="the field with the summary (default: summary)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of the files (default: detected)")


def add_languages(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--src-lang", metavar="CODE", help="mBART's code for the documents, such as ru_RU")
    parser.add_argument("--tgt-lang", metavar="CODE", help="mBART's code for the summaries")


def add_separator(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--separator",
        metavar="TEXT",
        help="what a GPT reads after the text (default: its own, else a line 'TL;DR:')",
    )


def add_revision(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--revision", metavar="NAME", help="a branch, tag or commit of a hub model")


def add_modules(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--module-import", action="append", metavar="MODULE", help="registers seqio tasks; repeats"
    )


def add_source(parser: argparse.ArgumentParser, required: bool = True) -> None:
    choice = parser.add_mutually_exclusive_group(required=required)
    choice.add_argument("--data", metavar="PATH", help=f"{DATA_HELP}; or a token cache")
    choice.add_argument("--task", metavar="NAME", help="a seqio task or mixture; `t5x-ru list` names ours")
    parser.add_argument(
        "--task-dir", metavar="DIR", help="a local copy of Gazeta or C4 (default: from the hub)"
    )
    parser.add_argument(
        "--max-shards", type=positive, metavar="N", help="take only the first N files of each split"
    )
    add_modules(parser)
    add_layout(parser)


def add_beam(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--beam",
        type=shlex.split,
        metavar="OPTIONS",
        help="run on Apache Beam, with its options: --beam='--runner=FlinkRunner --parallelism=64'",
    )


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def layout_of(options: argparse.Namespace) -> "TableLayout":
    from t5x_ru.io.readers.rows import TableLayout

    return TableLayout(**given(options, "source_field", "target_field", "encoding"))


def note_new_encoding(options: argparse.Namespace) -> None:
    if options.encoding and options.encoding.lower().replace("-", "") != "utf8":
        logging.getLogger(__name__).warning(
            "The new files are UTF-8, so leave --encoding out when you use them."
        )


def source_of(options: argparse.Namespace) -> "Source":
    from t5x_ru.data.sources import Source

    return Source(
        options.data,
        options.task,
        options.module_import or (),
        layout_of(options),
        options.task_dir,
        options.max_shards,
    )
