"""Compiles the inference engine's programs for a GPU that is not here, and counts their memory traffic.

A decoding step must read the decoder's weights and the KV cache once. The table compares it with that.
"""

import argparse
import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from t5x_ru.checkpoints.loading import open_start
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.search import PauseAt, default_strategy
from t5x_ru.inference import programs
from t5x_ru.io.environment import quiet_cuda_plugin
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.decoding_form import narrowed
from t5x_ru.models.parameters import assemble, parameter_shapes
from t5x_ru.models.registry import FAMILIES
from t5x_ru.ops.compute import Compute
from t5x_ru.parallel.sharding import DEFAULT_MESH, make_mesh, sharding_of
from t5x_ru.planning.chips import CHIPS
from t5x_ru.planning.compile_only_devices import assuming_cudnn, compile_only_devices
from t5x_ru.planning.hlo import Program

JOINING = 4  # documents that are encoded at once


def compile_programs(
    config: ModelConfig, chip: str, dtype: str, options: DecodingOptions, rows: int, length: int, draft: int
) -> tuple[dict[str, Any], int]:
    """Returns each program by name, and the bytes of the weights and the cache that a step reads."""
    mesh = make_mesh(DEFAULT_MESH, compile_only_devices(chip, 1))
    compute = dataclasses.replace(Compute.for_inference(mesh, dtype, "cudnn"), packed=True)

    def shapes(tree: Any) -> Any:
        place = functools.partial(jax.ShapeDtypeStruct, sharding=sharding_of(mesh))
        return jax.tree.map(lambda one: place(np.shape(one), one.dtype), tree)

    def build(stored: dict[str, jax.Array]) -> Any:
        if compute.weights:
            stored = {name: narrowed(name, stored.__getitem__, config, compute) for name in stored}
        return FAMILIES[config.family].decoder(assemble(config, stored), compute)

    compiled = {}

    def run(name: str, program: Any, *arguments: Any, **static: Any) -> Any:
        lowered = program.lower(*shapes(arguments), **static)
        compiled[name] = lowered.compile()
        return lowered.out_info

    tokens: Any = np.zeros((JOINING, length), np.int32)
    places = np.zeros(JOINING, np.int32)
    static = {"strategy": default_strategy(options), "capacity": options.steps + (draft and draft + 1)}
    with jax.set_mesh(mesh), assuming_cudnn(CHIPS[chip]):
        decoder = jax.eval_shape(build, parameter_shapes(config, mesh))
        prefilled = run("prefill", jax.jit(type(decoder).prefill), decoder, tokens, tokens)
        unpacked = run("unpack", programs.unpack, prefilled, programs.Spans(*[places] * 3), length=length)
        documents = programs.Documents(
            unpacked, tokens, RowOptions.of([options] * JOINING, [(0, 0)] * JOINING)
        )
        state = run("empty_state", programs.empty_state, decoder, documents, **static, rows=rows)
        run("join", programs.join, decoder, state, places, documents, **static)
        run("select_rows", programs.select_rows, state, np.zeros(rows // 2, np.int32))
        limits = PauseAt(*np.zeros(3, np.int32))
        run("advance", programs.advance, decoder, state, np.zeros(rows, bool), limits, draft_length=draft)
    read = [decoder.model.decoder, decoder.model.heads()["tokens"], state.model]
    return compiled, sum(one.size * one.dtype.itemsize for one in jax.tree.leaves(read))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Transformer: a hub name or a folder; its weights are not read")
    parser.add_argument("--chip", default="h100", choices=[name for name in CHIPS if CHIPS[name].gpu])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "int8"])
    for name, default in ("rows", 256), ("beams", 4), ("length", 512), ("steps", 64), ("draft", 0):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--dump", type=argparse.FileType("w"), help="a file for the text of `advance`")
    flags = parser.parse_args()
    quiet_cuda_plugin()
    options = DecodingOptions(num_beams=flags.beams, max_new_tokens=flags.steps, no_repeat_ngram_size=4)
    config = open_start(flags.model, weights=False).config
    compiled, least = compile_programs(
        config, flags.chip, flags.dtype, options, flags.rows, flags.length, flags.draft
    )
    print("| Program | MB moved | Working MB |\n|---|---|---|")
    for name, program in compiled.items():
        moved, working = (
            Program(program.as_text()).bytes_moved(sparse_scatters=True),
            program.memory_analysis().temp_size_in_bytes,
        )
        print(f"| `{name}` | {moved / 1e6:,.0f} | {working / 1e6:,.0f} |")
    print(f"\n`advance` is counted for one step, whose weights and KV cache take {least / 1e6:,.0f} MB.")
    if flags.dump:
        flags.dump.write(compiled["advance"].as_text())


if __name__ == "__main__":
    main()
