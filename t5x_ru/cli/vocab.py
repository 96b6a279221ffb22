"""`t5x-ru vocab`"""

import argparse
import dataclasses
import logging

from t5x_ru.cli.arguments import (
    MODEL_HELP,
    Commands,
    add_command,
    add_revision,
    add_source,
    local_path,
    positive,
    source_of,
)
from t5x_ru.errors import UserError
from t5x_ru.text.sampling import SAMPLE_CHARACTERS

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    actions = add_command(commands, "vocab", "make or trim a vocabulary").add_subparsers(
        metavar="ACTION", required=True
    )
    parser = add_command(actions, "train", "train a vocabulary on the training split", train)
    add_source(parser)
    parser.add_argument(
        "--size", type=positive, default=32_000, metavar="N", help="ids in all (default: 32000)"
    )
    parser.add_argument(
        "--kind",
        choices=["unigram", "word"],
        default="unigram",
        help="SentencePiece's pieces (default), or the pointer-generator's whole words",
    )
    parser.add_argument(
        "--characters",
        type=positive,
        default=SAMPLE_CHARACTERS,
        metavar="N",
        help=f"learn from an even sample of at most so many (default: {SAMPLE_CHARACTERS})",
    )
    parser.add_argument("--out", required=True, type=local_path, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")

    parser = add_command(actions, "trim", "cut a multilingual model to the pieces that a corpus uses", trim)
    parser.add_argument("--model", required=True, metavar="MODEL", help=MODEL_HELP)
    add_revision(parser)
    add_source(parser)
    parser.add_argument(
        "--size", type=positive, default=30_000, metavar="N", help="most ids (default: 30000)"
    )
    parser.add_argument(
        "--out", required=True, type=local_path, metavar="DIR", help="a new Hugging Face folder"
    )


def train(options: argparse.Namespace) -> None:
    from t5x_ru.io.storage import write_file
    from t5x_ru.text.tokenizers.vocabulary import Vocabulary
    from t5x_ru.text.tokenizers.vocabulary_training import train_vocabulary
    from t5x_ru.text.tokenizers.word_vocabulary import train_words

    out = options.out.expanduser()
    if out.is_dir():
        raise UserError(f"{out} is a folder; give a file name for --out, such as vocab.model.")
    if out.exists() and not options.overwrite:
        raise UserError(f"{out} already exists; choose a new file, or replace it with --overwrite.")
    learn = train_words if options.kind == "word" else train_vocabulary
    write_file(out, learn(source_of(options).training_texts(), options.size, options.characters))
    log.info("Wrote a vocabulary of %d ids to %s.", Vocabulary.load(out).size, out)


def trim(options: argparse.Namespace) -> None:
    from t5x_ru.checkpoints.huggingface import trimming
    from t5x_ru.checkpoints.huggingface.export import export
    from t5x_ru.checkpoints.loading import open_start
    from t5x_ru.checkpoints.trained_on import keep_for_export
    from t5x_ru.io.storage import is_vacant
    from t5x_ru.models.parameters import count_parameters

    out, texts = options.out.expanduser(), source_of(options).training_texts()
    if not is_vacant(out):
        raise UserError(f"{out} already exists; choose a new folder for the trimmed model.")
    whole = open_start(options.model, options.revision)
    trimmed = trimming.trim(whole, texts, options.size)
    export(dataclasses.replace(trimmed, trained_on_key=keep_for_export(options.model)), out)
    before, after = (count_parameters(model.config, model.missing_module) for model in (whole, trimmed))
    print(f"Pieces: {whole.vocabulary.size:,} -> {trimmed.vocabulary.size:,}")
    saving = f"{1 - after / before:.0%} saved, {(before - after) * 4e-6:,.1f} MB in float32"
    print(f"Parameters: {before:,} -> {after:,} ({saving})")
