"""`t5x-ru data dedup`"""

import argparse
import json
import logging
from typing import Any

from t5x_ru.cli.arguments import (
    Commands,
    add_beam,
    add_command,
    add_source,
    given,
    local_path,
    note_new_encoding,
    source_of,
    whole,
)
from t5x_ru.errors import UserError, require_choice

log = logging.getLogger(__name__)


def register(actions: Commands) -> None:
    parser = add_command(
        actions, "dedup", "find repeated documents and unfit rows, and write a clean copy", run
    )
    add_source(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        default=0.5,
        metavar="SHARE",
        help="of their three-word runs that near-duplicates have in common (default: 0.5)",
    )
    parser.add_argument(
        "--show", type=whole, default=10, metavar="N", help="pairs and rows to list (default: 10)"
    )
    parser.add_argument(
        "--out",
        type=local_path,
        metavar="DIR",
        help="a new folder, for the data without near-duplicates in training",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every pair")
    parser.add_argument(
        "--language", metavar="CODE", help="flag rows in any other, as with ru (default: the commonest)"
    )
    parser.add_argument(
        "--drop-flagged",
        action="store_true",
        help="also leave out training rows in another language, or no longer than their summary",
    )
    parser.add_argument(
        "--boilerplate",
        type=whole,
        metavar="N",
        help="drop from training texts the lines that N of them have",
    )
    add_beam(parser)


def run(options: argparse.Namespace) -> None:
    from t5x_ru.data.cleaning import known_languages
    from t5x_ru.data.deduplication import CleaningOptions, Deduplication
    from t5x_ru.data.workers import BeamWorkers, LocalWorkers
    from t5x_ru.io.storage import is_vacant

    if not 0.2 <= options.threshold <= 1:
        raise UserError(f"--threshold is a share from 0.2 to 1, like 0.8, not {options.threshold}.")
    if options.boilerplate is not None and options.boilerplate < 3:
        raise UserError("--boilerplate counts the documents that share a line; give 3 or more.")
    if options.language is not None:
        require_choice("--language", options.language, known_languages())
    out = options.out and options.out.expanduser()
    if out and not is_vacant(out):
        raise UserError(f"{out} already exists; choose a new folder for the cleaned copies.")
    source, workers = (
        source_of(options),
        LocalWorkers() if options.beam is None else BeamWorkers(options.beam),
    )
    chosen = CleaningOptions(**given(options, "threshold", "language", "drop_flagged", "boilerplate"))
    with workers.shared_folder() as folder:
        found = Deduplication(source.row_files(), source.layout, chosen, folder, workers)
        figures = found.figures(None if options.json else options.show)
        if out:  # before printing, which ends the command if its reader has gone
            counts = found.write_cleaned(out)
            left_out = sum(split["rows"] for split in figures["splits"].values()) - sum(counts.values())
            written = ", ".join(f"{count} {split}" for split, count in counts.items())
            log.info("Wrote %s rows to %s, leaving out %d of training.", written, out, left_out)
            note_new_encoding(options)
    if options.json:
        print(json.dumps(figures, ensure_ascii=False))
    else:
        _print_pairs(figures)
        _print_flags(figures)
        if options.boilerplate:
            print(f"\nLines in {options.boilerplate} or more texts: {figures['boilerplate_lines']:,}")
    if 2 * figures["to_remove"] > figures["splits"].get("train", {}).get("rows", 0):
        log.warning("Most of the training rows would go; read some of them before you train on the rest.")
    if figures["to_remove"] and not out:
        log.info("--out DIR writes a copy of the data without %d of its training rows.", figures["to_remove"])


def _print_pairs(figures: dict[str, Any]) -> None:
    splits, counts = figures["splits"], figures["pair_counts"]
    print(f"{'Split':12}{'Rows':>9}" + "".join(f"{'duplicated in ' + name:>28}" for name in splits))
    for name, split in splits.items():
        cells = (
            f"{count:,} ({count / max(split['rows'], 1):.1%})" for count in split["with_twin_in"].values()
        )
        print(f"{name:12}{split['rows']:9,}" + "".join(f"{cell:>28}" for cell in cells))
    print(f"\n{sum(counts.values()):,} pairs have a similarity of {figures['threshold']:g} or more.")
    for kind, title in ("between", "between splits"), ("within", "within a split"):
        group = [
            one for one in figures["pairs"] if (one["a"]["split"] == one["b"]["split"]) == (kind == "within")
        ]
        if group:
            print(f"\nThe closest {len(group)} of {counts[kind]:,} {title}:")
        for pair in group:
            print(f"\n  {pair['similarity']:.2f}", _side(pair["a"]), _side(pair["b"]), sep="\n")


def _print_flags(figures: dict[str, Any]) -> None:
    for flag, meaning in (
        ("short_text", "Rows whose text is no longer than their summary"),
        ("other_language", f"Rows in another language than {figures['language']}"),
    ):
        if count := sum(split["flagged"][flag] for split in figures["splits"].values()):
            print(f"\n{meaning}: {count:,}", *map(_side, figures["flagged"][flag]), sep="\n")


def _side(side: dict[str, Any]) -> str:
    from t5x_ru.io.notices import printable

    return f"  {side['split']}: {printable(side['place'])}\n    {printable(side['excerpt'])}"
