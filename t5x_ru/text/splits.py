"""Finds the files of each split behind a `--data` argument."""

import functools
import glob
import logging
import re
from collections.abc import Collection
from pathlib import Path

from t5x_ru.errors import UserError
from t5x_ru.text.files import suffix_of
from t5x_ru.text.reading import FORMATS, JSON_SUFFIXES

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


_ABOUT_DATA = re.compile("readme|licen[cs]e", re.IGNORECASE)


def find_files(data: str) -> list[Path]:
    """Those of a file, a glob or a folder."""
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = _files_in(path)
    else:
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        files = [Path(match) for match in matches if Path(match).is_file()]
        if not files:
            raise UserError(f"{data} does not exist; give a file, a quoted glob or a folder.")
    seen: dict[Path, Path] = {}
    for file in files:
        name = file.name[:-3] if file.suffix.lower() == ".gz" else file.name
        stem = file.with_name(name).with_suffix("") if suffix_of(file) in FORMATS else file.with_name(name)
        if seen.setdefault(stem, file) != file:
            raise UserError(
                f"{seen[stem]} is there also as {file.name}, and would count twice; move one away."
            )
    return files


def find_splits(data: str, lone_split: str = TRAIN, by_name: bool = False) -> dict[str, list[Path]]:
    """Groups a file, a glob or a folder by split.

    A lone file is taken whole as `lone_split`, whatever its name. So are several files whose names
    say no split, and a glob that picks out the files of a single one, unless the caller
    wants a split `by_name`.
    """
    path, files = Path(data).expanduser(), find_files(data)
    if path.is_file():
        return {lone_split: files}
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_in_name(file), []).append(file)
    if 2 * len(splits.get(None, [])) > len(files) and len(splits) > 1 and suffix_of(files[0]) == ".txt":
        split, (file, *_) = next(item for item in splits.items() if item[0])
        raise UserError(
            f"The name of {file} says the split {split}, and most files beside it say none; "
            "rename it, or name them all by split."
        )
    if list(splits) == [None] and by_name and len(files) > 1:
        raise UserError(f"No file name in {data} says a split; rename the files, or give one of them.")
    if len(splits) == 1 and (None in splits or not (by_name or path.is_dir())):
        splits = {lone_split: files}
    notes = []
    for split, group in splits.items():
        if split and len(group) > 1:
            names = ", ".join(file.name for file in group[:5]) + ", …" * (len(group) > 5)
            notes.append(f"The {split} split is {len(group)} files together: {names}.")
    if None in splits:
        notes.append(f"Left out, as their names say no split: {', '.join(map(str, splits[None]))}.")
    if notes:
        _note("\n".join(notes))
    return {split: splits[split] for split in (TRAIN, VALIDATION, TEST, lone_split) if split in splits}


def choose_split(requested: str | None, available: Collection[str], data: str) -> str:
    """The split to use: the requested one, else test, else validation."""
    wanted = [requested, SPLIT_NAMES.get(requested.casefold())] if requested else [TEST, VALIDATION]
    for split in wanted:
        if split is not None and split in available:
            if not requested and split != TEST:
                log.warning("%s has no test split, so its validation split is scored.", data)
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


def _files_in(folder: Path) -> list[Path]:
    """Its tables, or else its text files."""
    # The second kind of name is Excel's lock on a file that it has open.
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "~$"))]
    found, texts = (
        [entry for entry in entries if entry.is_file() and suffix_of(entry) in suffixes]
        for suffixes in (FORMATS, [".txt"])
    )
    # Beside a split's JSON, a table of another format is most often its source, or notes on it.
    in_json = {_splits_in_name(table) for table in found if suffix_of(table) in JSON_SUFFIXES}
    tables = [one for one in found if suffix_of(one) in JSON_SUFFIXES or _splits_in_name(one) not in in_json]
    deeper = f"a quoted glob like '{folder}/**/*.txt' reads subfolders"
    if not tables and not texts:
        raise UserError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .parquet or .txt files; {deeper}.")
    if tables and len(texts) > len(tables):
        raise UserError(
            f"{folder} holds both {tables[0].name} and {len(texts)} text files; choose with a quoted glob, "
            f"like '{folder}/*.txt'."
        )
    taken = set(tables or texts)
    if others := [one.name for one in entries if one not in taken and not _ABOUT_DATA.match(one.name)]:
        _note(
            f"Left out of {folder}: {', '.join(others[:5])}{', …' * (len(others) > 5)}; "
            "a quoted glob chooses other files."
        )
    return tables or texts


@functools.lru_cache(4)
def _note(message: str) -> None:
    """A command looks at its data several times, and need say this only once."""
    log.warning("%s", message)


def _splits_in_name(file: Path) -> frozenset[str]:
    words = re.findall("[a-z]+", file.name.casefold())
    return frozenset(SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES)


def _split_in_name(file: Path) -> str | None:
    named = sorted(_splits_in_name(file))
    if len(named) > 1:
        raise UserError(f"The name of {file} says both {' and '.join(named)}; rename it.")
    return named[0] if named else None
