"""The names of our own seqio tasks. Registering them would take TensorFlow, which is slow to import."""

from t5x_ru.data.objectives import OBJECTIVES

# The ending of a task's name, with the columns that it reads or the objective that it ends with.
GAZETA_COLUMNS = {"": ["text", "summary"], "_headlines": ["text", "title"], "_text": ["text"]}
C4_OBJECTIVES = {"_text": None} | {
    f"_{name}": name for name, kind in OBJECTIVES.items() if not kind.needs_summaries
}
TASK_NAMES = sorted(
    [f"gazeta_{version}{ending}" for version in ("v1", "v2") for ending in GAZETA_COLUMNS]
    + [corpus + ending for corpus in ("c4_en", "mc4_ru") for ending in C4_OBJECTIVES]
)
