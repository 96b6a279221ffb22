"""What a run would take on hardware that is not here, from its request alone."""

from typing import Any

from t5x_ru.buckets import locate
from t5x_ru.data.batch import Lengths
from t5x_ru.data.cache import TokenCache
from t5x_ru.errors import UserError, require_choice
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.parameters import count_parameters
from t5x_ru.objectives import OBJECTIVES, make_objective
from t5x_ru.opening import open_config
from t5x_ru.sharding import MESH_AXES, adapt_mesh, mesh_sizes
from t5x_ru.text.vocabulary import Vocabulary
from t5x_ru.training import sizing
from t5x_ru.training.chips import CHIPS
from t5x_ru.training.configuration import DEFAULT_MODEL_FILE, Request
from t5x_ru.training.footprint import USABLE, Grid, Placement, Workload
from t5x_ru.training.origin import adjusted_config
from t5x_ru.training.run_folder import RunFolder
from t5x_ru.training.settings import SUMMARIES, Macros, overlay

_USUAL_VOCABULARY, _USUAL_LENGTHS = 32_000, Lengths(512, 128)


def forecast(request: Request, devices: int, chip_name: str | None, utilisation: float) -> dict[str, Any]:
    """The figures that `t5x-ru plan --json` prints."""
    assumed: list[str] = []
    macros, config = _settings_and_model(request, assumed)
    shape = macros["MESH"] if "MESH" in request.given else adapt_mesh(macros["MESH"], devices)
    grid, given_parts = Grid(*mesh_sizes(shape, devices)), request.given.get("NUM_MICROBATCHES", 1)
    rows = macros.get("BATCH_SIZE") or sizing.usual_batch(False, grid.row_shards * given_parts)
    if rows % grid.row_shards:
        raise UserError(
            f"BATCH_SIZE {rows} does not divide over {grid.row_shards} devices; take fewer, or give some to "
            "the tensor axis of MESH."
        )
    sizing.require_division(rows, given_parts, grid.row_shards)
    work = Workload(
        config,
        _lengths(request, macros, config, assumed),
        rows,
        macros.get("OPTIMIZER") or config.usual_optimizer("INITIAL_CHECKPOINT_PATH" in macros),
        macros.get("DTYPE", "bfloat16"),
        macros.get("ENCODER_OPTIMIZER"),
    )
    if chip_name is not None:
        require_choice("--chip", chip_name := chip_name.lower().removeprefix("tpu").strip(" -_"), CHIPS)
    chip = CHIPS[chip_name] if chip_name else None
    limit = chip.limit if chip else float("inf")
    placement = work.carry_over(grid, limit, macros, request.given)
    figures = {
        "parameters": count_parameters(config),
        "rows": rows,
        "lengths": work.lengths._asdict(),
        "optimizer": work.optimizer,
        "dtype": work.dtype,
        "flops": work.flops(),
        **_describe(work, placement),
        "replicated": [
            axis for axis, size in config.axis_sizes.items() if size % getattr(grid, MESH_AXES[axis][0])
        ],
        "assumed": assumed,
    }
    if not chip:
        return figures
    fits, seconds = (
        work.fits(placement, limit),
        work.flops() / (devices * chip.teraflops * 1e12 * utilisation),
    )
    better = None if fits else work.suggest(devices, limit)
    return figures | {
        "chip": chip_name,
        "limit": int(USABLE * limit),
        "fits": fits,
        "suggestion": better and _describe(work, better),
        "utilisation": utilisation,
        "step_seconds": seconds,
        "steps": macros.get("TRAIN_STEPS"),
    }


def _describe(work: Workload, placement: Placement) -> dict[str, Any]:
    return {
        "mesh": placement.grid._asdict(),
        "microbatches": placement.microbatches,
        "remat": placement.remat,
        "memory": work.memory(placement)._asdict(),
        "collectives": [one._asdict() for one in work.collectives(placement)],
    }


def _settings_and_model(request: Request, assumed: list[str]) -> tuple[Macros, ModelConfig]:
    if "MODEL_DIR" in request.given and (run := RunFolder(locate(request.given["MODEL_DIR"]))).exists():
        stored = run.manifest()
        return overlay(request.defaults, stored.settings, request.given), stored.model
    macros = overlay(request.defaults, request.given)
    if name := macros.get("INITIAL_CHECKPOINT_PATH"):
        return macros, adjusted_config(request, *open_config(name, macros.get("REVISION")), name)
    if "VOCABULARY" in macros and locate(macros["VOCABULARY"]).exists():
        size = Vocabulary.load(macros["VOCABULARY"]).size
    elif "DATA" in macros and TokenCache.is_at(folder := locate(macros["DATA"])):
        size = TokenCache(folder).vocabulary.size
    else:
        size = _USUAL_VOCABULARY
        assumed.append(f"a vocabulary of {size:,} ids (--vocab)")
    if not request.architecture:
        assumed.append(
            f"a new run of {DEFAULT_MODEL_FILE} (--gin_file, --init, or --out with an existing run)"
        )
    return macros, request.new_config(size)


def _lengths(request: Request, macros: Macros, config: ModelConfig, assumed: list[str]) -> Lengths:
    given = macros.get("TASK_FEATURE_LENGTHS", {})
    inputs = given.get("inputs", min(_USUAL_LENGTHS.inputs, config.longest or _USUAL_LENGTHS.inputs))
    task = macros.get("MIXTURE_OR_TASK_NAME", "")
    usual = next((name for name in OBJECTIVES if task.endswith(name)), macros.get("OBJECTIVE"))
    if request.command == "pretrain":
        usual = usual or config.usual_objective
    choices = [entry.get("objective", usual or SUMMARIES) for entry in macros.get("MIXTURE", [{}])]
    if "targets" not in given and SUMMARIES in choices:
        assumed.append(f"summaries of up to {_USUAL_LENGTHS.targets} tokens (TASK_FEATURE_LENGTHS)")
    targets = given.get("targets") or max(
        _USUAL_LENGTHS.targets
        if choice == SUMMARIES
        else make_objective(choice, request.objectives).target_room(inputs - 1) + 1
        for choice in choices
    )
    for feature, length in ("inputs", inputs), ("targets", targets):
        config.require_length(f"TASK_FEATURE_LENGTHS[{feature!r}]", length)
    rows = [
        (inputs, targets)
        if choice == SUMMARIES
        else make_objective(choice, request.objectives).row(inputs, targets)
        for choice in choices
    ]
    return Lengths(*map(max, zip(*rows, strict=True)))
