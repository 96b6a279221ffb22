"""`t5x-ru plan`"""

import argparse
import json
import shlex
from typing import Any

from t5x_ru.cli.arguments import Commands, add_command, positive
from t5x_ru.cli.training import add_run, request_of
from t5x_ru.errors import UserError


def register(commands: Commands) -> None:
    parser = add_command(commands, "plan", "work out a run's memory, traffic and time before renting", run)
    parser.add_argument(
        "command", nargs="?", choices=["finetune", "pretrain"], default="finetune", help="the run's command"
    )
    parser.add_argument("--devices", type=positive, required=True, metavar="N", help="chips in all")
    parser.add_argument("--chip", metavar="NAME", help="v4, v5e, v5p, v6e, a100, a100-40 or h100")
    parser.add_argument(
        "--utilisation",
        "--utilization",
        type=float,
        default=0.35,
        metavar="SHARE",
        help="of the chips' peak rate (default: 0.35)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_run(parser, "as in the run", trains=False)


def run(options: argparse.Namespace) -> None:
    from t5x_ru.training.forecast import forecast

    if not 0 < options.utilisation <= 1:
        raise UserError(f"--utilisation is a share of the peak rate, like 0.35, not {options.utilisation}.")
    figures = forecast(request_of(options), options.devices, options.chip, options.utilisation)
    if options.json:
        print(json.dumps(figures))
        return
    lengths, memory = figures["lengths"], figures["memory"]
    if figures["assumed"]:
        print(f"All this assumes {' and '.join(figures['assumed'])}.\n")
    print(f"{figures['rows']} rows of {lengths['inputs']} + {lengths['targets']} tokens", end="; ")
    print(f"{figures['optimizer']}; {figures['dtype']}\n{_flags(figures)}\n")
    _line("Parameters", f"{figures['parameters']:,}", "exact")
    _line("Matrix products a step", f"{figures['flops'] / 1e12:,.2f} TFLOP", "exact")
    print("Memory a device")
    for name, size in memory.items():
        _line(f"  {name}", _bytes(size), "exact" if name in ("weights", "optimizer") else "upper estimate")
    _line("  in all", _bytes(sum(memory.values())), "upper estimate")
    print("Collectives, sent by a device each step" + ": none" * (not figures["collectives"]))
    for one in figures["collectives"]:
        _line(f"  {one['kind']} of {one['purpose']} over {one['axis']}", _bytes(one["sent"]), "estimate")
    for axis in figures["replicated"]:
        print(f"The mesh does not divide the model's {axis} axis, so every device holds all of it.")
    if "chip" in figures:
        _print_verdict(figures, options.devices)


def _print_verdict(figures: dict[str, Any], devices: int) -> None:
    chips = f"{devices} x {figures['chip']}, counting on {_bytes(figures['limit'])} of each"
    print(f"\nBy this estimate the run {'fits' if figures['fits'] else 'does not fit'} on {chips}.")
    if better := figures["suggestion"]:
        print(f"It would, in {_bytes(sum(better['memory'].values()))}, with:\n  {_flags(better)}")
    elif not figures["fits"]:
        leaner = "" if figures["optimizer"] == "adafactor" else ", use adafactor,"
        print(f"No mesh of these devices fits it; add devices{leaner} or shorten the rows.")
        return
    steps, seconds = figures["steps"] or 1000, figures["step_seconds"]
    hours = f"{steps:,} steps take {steps * seconds / 3600:,.2f} hours"
    print(f"At {figures['utilisation']:.0%} of the peak rate, a step takes {seconds:.3g} s, and {hours}.")
    if not figures["steps"]:
        print("The steps of an epoch depend on the data; give --steps for the whole run's time.")


def _flags(figures: dict[str, Any]) -> str:
    mesh = f'"--gin.MESH={figures["mesh"]}"'
    return f"{mesh} " + shlex.join(
        [f"--gin.NUM_MICROBATCHES={figures['microbatches']}", f"--gin.REMAT={figures['remat']}"]
    )


def _line(label: str, value: str, kind: str) -> None:
    print(f"{label:44}{value:>18}  {kind}")


def _bytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.2f} MB"
