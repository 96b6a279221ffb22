"""Reads saved predictions, and checks that they belong to the data."""

from collections.abc import Sequence
from pathlib import Path

from t5x_ru.errors import UserError
from t5x_ru.text.reading import Layout, read_rows

PREDICTION_FIELD = "prediction"


def read_predictions(path: Path, documents: Sequence[str], layout: Layout) -> list[str]:
    """One prediction for each of `documents`, from what `summarize` printed."""
    rows = list(read_rows([path], keep_blank=True))
    remedy = "Summarize the same file and split that you evaluate on."
    if len(rows) != len(documents):
        raise UserError(f"{path} has {len(rows)} predictions for {len(documents)} examples. {remedy}")
    for row, document in zip(rows, documents, strict=True):
        if not row.has(PREDICTION_FIELD):
            raise UserError(
                f"{row.place}: no field {PREDICTION_FIELD!r}; give the output of `t5x-ru summarize`."
            )
        if row.has(layout.source_field) and row.text(layout.source_field) != document:
            raise UserError(
                f"{row.place}: its {layout.source_field!r} is not that of the same example. {remedy}"
            )
    return [row.text(PREDICTION_FIELD) for row in rows]
