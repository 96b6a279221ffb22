"""`t5x-ru summarize`"""

import argparse
import itertools
import json
import logging
import sys
from pathlib import Path

from t5x_ru.cli.arguments import MODEL_HELP, Commands, add_command, add_layout, layout_of
from t5x_ru.cli.generation import add_generation, generator
from t5x_ru.errors import UserError

log = logging.getLogger(__name__)

_CHUNK_ROWS = 1024  # enough to sort by length, and few enough that memory does not grow with the file


def register(commands: Commands) -> None:
    parser = add_command(commands, "summarize", "summarize a text, or each row of a table", run)
    parser.add_argument("--model", required=True, metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "path",
        nargs="?",
        default="-",
        metavar="PATH",
        help="a text file, a JSON Lines file, or - for standard input",
    )
    add_layout(parser)
    add_generation(parser)


def run(options: argparse.Namespace) -> None:
    from t5x_ru.text.reading import is_table

    path = Path(options.path).expanduser()
    if is_table(path, options.encoding):
        _summarize_table(path, options)
    else:
        _summarize_text(path, options)


def _summarize_text(path: Path, options: argparse.Namespace) -> None:
    from t5x_ru.text.reading import looks_like_rows, read_document

    piped = options.path == "-"
    if piped and sys.stdin.isatty():
        log.info("Type or paste the text, then press Ctrl-D.")
    text = read_document(sys.stdin.buffer if piped else path, options.encoding).strip()
    if not text:
        raise UserError(f"{'Standard input' if piped else path} is empty; give a text to summarize.")
    if looks_like_rows(text):
        raise UserError(
            f"{'Standard input' if piped else path} holds JSON, not plain text; give rows as a .jsonl file."
        )
    with generator(options, 1) as generate:
        (candidates,) = generate([text])
    print("\n".join(candidate.text for candidate in candidates))


def _summarize_table(path: Path, options: argparse.Namespace) -> None:
    from t5x_ru.evaluation.predictions import PREDICTION_FIELD
    from t5x_ru.text.reading import read_rows

    layout = layout_of(options)
    # A first pass finds a broken line before any time is spent on the model.
    filled = [bool(row.text(layout.source_field)) for row in read_rows([path], layout.encoding)]
    if not filled:
        raise UserError(f"{path} has no rows; give texts to summarize.")
    if not all(filled):
        log.warning(
            "%d of %d rows have no text, and get an empty prediction.", filled.count(False), len(filled)
        )
    rows = read_rows([path], layout.encoding)
    with generator(options, len(filled), ["source_field"]) as generate:
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            found = generate([row.text(layout.source_field) for row in chunk])
            for row, candidates in zip(chunk, found, strict=True):
                added: dict[str, object] = {PREDICTION_FIELD: candidates[0].text if candidates else ""}
                if len(candidates) > 1:
                    added["candidates"] = [{"text": one.text, "score": one.score} for one in candidates]
                print(json.dumps(row.values | added, ensure_ascii=False))
            sys.stdout.flush()
