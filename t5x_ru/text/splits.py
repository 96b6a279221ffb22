"""Finds the files of each split behind a `--data` argument."""

import glob
import logging
import re
from collections.abc import Collection
from pathlib import Path

from t5x_ru.errors import UserError
from t5x_ru.text.reading import TABLE_SUFFIXES, suffix_of

log = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validation": VALIDATION,
    "dev": VALIDATION,
    "test": TEST,
}


def find_splits(data: str, lone_split: str = TRAIN, by_name: bool = False) -> dict[str, list[Path]]:
    """Groups a file, a glob or a folder by split.

    A lone file is taken whole as `lone_split`, whatever its name. So are several files whose names
    say no split, and a glob that picks out the files of a single one, unless the caller
    wants a split `by_name`.
    """
    path = Path(data).expanduser()
    if path.is_file():
        return {lone_split: [path]}
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if suffix_of(file) in TABLE_SUFFIXES]
        files = [file for file in files if file.is_file() and not file.name.startswith(".")]
        if not files:
            raise UserError(f"{data} holds no JSON Lines files (.jsonl or .jsonl.gz); check the path.")
    else:
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        files = [Path(match) for match in matches if Path(match).is_file()]
        if not files:
            raise UserError(f"{data} does not exist; --data takes a file, a glob, a folder or a token cache.")

    for file in files:
        if file.with_name(file.name + ".gz") in files:
            raise UserError(f"{file} is there both plain and gzipped and would count twice; move one away.")
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_in_name(file), []).append(file)
    if list(splits) == [None] and by_name and len(files) > 1:
        raise UserError(f"No file name in {data} says a split; rename the files, or give one of them.")
    if len(splits) == 1 and (None in splits or not (by_name or path.is_dir())):
        splits = {lone_split: files}
    for split, group in splits.items():
        if split and len(group) > 1:
            names = ", ".join(file.name for file in group[:5]) + ", …" * (len(group) > 5)
            log.info("The %s split is %d files together: %s.", split, len(group), names)
    if None in splits:
        log.warning("Left out, as their names say no split: %s.", ", ".join(map(str, splits[None])))
    return {split: splits[split] for split in (TRAIN, VALIDATION, TEST, lone_split) if split in splits}


def choose_split(requested: str | None, available: Collection[str], data: str) -> str:
    """The split to use: the requested one, else test, else validation."""
    wanted = [requested, SPLIT_NAMES.get(requested.casefold())] if requested else [TEST, VALIDATION]
    for split in wanted:
        if split is not None and split in available:
            return split
    missing = requested or "test or validation"
    raise UserError(f"{data} has no {missing} split, only {', '.join(available)}; add one, or set --split.")


def training_files(data: str) -> list[Path]:
    splits = find_splits(data)
    require_training_split(splits, data)
    return splits[TRAIN]


def require_training_split(available: Collection[str], data: str) -> None:
    if TRAIN not in available:
        raise UserError(
            f"{data} has no train split, only {', '.join(available)}; add one, or give a lone file."
        )


def _split_in_name(file: Path) -> str | None:
    words = re.findall("[a-z]+", file.name.casefold())
    named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    if len(named) > 1:
        raise UserError(f"The name of {file} says both {' and '.join(sorted(named))}; rename it.")
    return named.pop() if named else None
