"""`t5x-ru vocab`"""

import argparse
import logging
from pathlib import Path

from t5x_ru.cli.arguments import DATA_HELP, Commands, add_command, add_layout, layout_of, positive
from t5x_ru.errors import UserError

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    actions = add_command(commands, "vocab", "make a vocabulary").add_subparsers(
        metavar="ACTION", required=True
    )
    parser = add_command(actions, "train", "train a SentencePiece vocabulary on the training split", train)
    parser.add_argument("--data", required=True, metavar="PATH", help=f"{DATA_HELP}; or a text file")
    parser.add_argument(
        "--size", type=positive, default=32_000, metavar="N", help="ids in all (default: 32000)"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    add_layout(parser)


def train(options: argparse.Namespace) -> None:
    from t5x_ru.storage import write_file
    from t5x_ru.text.reading import read_texts
    from t5x_ru.text.splits import training_files
    from t5x_ru.text.vocabulary import Vocabulary
    from t5x_ru.text.vocabulary_training import train_vocabulary

    out = options.out.expanduser()
    if out.is_dir():
        raise UserError(f"{out} is a folder; give a file name for --out, such as vocab.model.")
    if out.exists() and not options.overwrite:
        raise UserError(f"{out} already exists; choose a new file, or replace it with --overwrite.")
    write_file(
        out, train_vocabulary(read_texts(training_files(options.data), layout_of(options)), options.size)
    )
    log.info("Wrote a vocabulary of %d ids to %s.", Vocabulary.load(out).size, out)
