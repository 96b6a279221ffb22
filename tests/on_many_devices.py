"""What test_sharding.py measures in a process with simulated devices. It prints JSON."""

import functools
import json
import math
import re
import sys

import jax
import numpy as np

from t5x_ru.data.batch import Lengths, make_batch
from t5x_ru.data.loader import batch_shapes
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.inference import programs, runner
from t5x_ru.inference.runner import Runner
from t5x_ru.layers.dropout import Dropout
from t5x_ru.models.parameters import assemble, initialize, parameter_shapes
from t5x_ru.ops import plain_attention
from t5x_ru.ops.backends import BACKENDS
from t5x_ru.ops.compute import Compute
from t5x_ru.ops.pallas_attention import PallasAttention
from t5x_ru.parallel.sharding import make_mesh, sharding_of
from t5x_ru.planning.workload import Grid, Placement, Workload
from t5x_ru.training.ahead_of_time import trace_decoding
from t5x_ru.training.configuration import read_request
from t5x_ru.training.optimizers import Optimizer
from t5x_ru.training.step import Trainer

import tiny

FAMILIES = {name: tiny.V1_1 | {"family": name} for name in ("mt5", "umt5")} | {"t5": {}}
FAMILIES |= {name: tiny.BART | {"family": name} for name in ("bart", "mbart", "pegasus")}
FAMILIES = {name: variant | {"num_heads": 8, "head_dim": 4} for name, variant in FAMILIES.items()}
FAMILIES |= tiny.OTHERS | {"gpt2": tiny.GPT | {"num_heads": 8, "head_dim": 4}}
FAMILIES["bertsum"] |= {"num_heads": 8, "head_dim": 4, "decoder_heads": 8}
BEAMS = DecodingOptions(num_beams=3, max_new_tokens=8, no_repeat_ngram_size=2)


def train(family, *shapes):
    """The first mesh is one device."""
    config, lengths = tiny.config(**FAMILIES[family]), Lengths(40, 20)
    optimizer, found = "adafactor" if family == "t5" else "adamw", []
    for shape in [None, *map(json.loads, shapes)]:
        mesh = make_mesh(shape) if shape else make_mesh(devices=jax.devices()[:1])
        compute = Compute()
        if shape and family in (
            "mt5",
            "pegasus",
            "gpt2",
            "pointer_generator",
        ):  # as long rows and a large vocabulary go
            plain_attention.MOST_PAIRS, plain_attention.QUERY_BLOCK = 0, 16
            compute = Compute(most_logits=8 * config.padded_vocab_size)
        trainer = Trainer(config, mesh, compute, Optimizer(optimizer, config), max_gradient_norm=1.0)
        state, losses = trainer.start(initialize(config, 0, trainer.shapes.parameters)), []
        for step in range(1, 21):
            examples = tiny.examples(step % 3, 16)
            batch = make_batch([examples[row : row + 2] for row in range(0, 16, 2)], lengths.features)
            batch = jax.device_put(
                jax.tree.map(lambda part: part[None], batch), sharding_of(mesh, None, "batch")
            )
            state, step_metrics = trainer.step(state, batch, step, 3e-3)
            losses.append(float(step_metrics.loss))
        written = Runner(assemble(config, state.parameters), mesh, Compute()).generate(
            tiny.sequences(0, 7, 20), BEAMS
        )
        planned = Workload(config, lengths, 8, Compute(), Optimizer(optimizer, config)).memory(
            Placement(Grid(**mesh.shape), 1, "none")
        )
        held = [
            sum(leaf.addressable_shards[-1].data.nbytes for leaf in jax.tree.leaves(part)) for part in state
        ]
        found.append(
            {
                "losses": losses,
                "summaries": [best.tokens for (best,) in written],
                "held": held,
                "planned": planned[:2],
            }
        )
    return found


def gradients(shape, *forms):
    """For each form of the step, with dropout: its largest relative difference from one device's gradient."""
    config, examples = tiny.config(**tiny.V1_1, encoder_layers=1), tiny.examples(0, 16)
    rows = make_batch([examples[row : row + 2] for row in range(0, 16, 2)], Lengths(40, 20).features)

    def found(mesh, microbatches, whole_gradients=True, **settings):
        trainer = Trainer(
            config,
            mesh,
            Compute(**settings),
            Optimizer("adamw", config),
            Dropout(0.1),
            whole_gradients=whole_gradients,
        )
        batch = jax.tree.map(lambda part: part.reshape(microbatches, -1, part.shape[1]), rows)
        with jax.set_mesh(mesh):
            parameters = initialize(config, 0, trainer.shapes.parameters)
            return jax.device_get(jax.jit(trainer.gradients)(parameters, batch)[0])

    plain = functools.cache(lambda count: found(make_mesh(devices=jax.devices()[:1]), count))
    errors = []
    for form in map(json.loads, forms):
        expected, own = plain(form["microbatches"]), found(make_mesh(json.loads(shape)), **form)
        errors.append(
            max(
                float(np.linalg.norm(own[name] - one) / np.linalg.norm(one)) for name, one in expected.items()
            )
        )
    return errors


def tpu_kernels(shape):
    """The shapes that the TPU's forward kernels return, in the step and in scoring."""
    BACKENDS["pallas"] = PallasAttention(interpret=False)
    config, mesh, lengths = tiny.config(head_dim=128), make_mesh(json.loads(shape)), Lengths(256, 128)
    trainer = Trainer(config, mesh, Compute("bfloat16", attention="pallas"), Optimizer("adamw", config))
    batch = batch_shapes(8, 1, lengths.features, mesh)
    rows = jax.tree.map(
        lambda part: jax.ShapeDtypeStruct(part.shape[1:], part.dtype, sharding=sharding_of(mesh, "batch")),
        batch,
    )
    with jax.set_mesh(mesh):
        scoring = runner.score_batch.trace(assemble(config, trainer.shapes.parameters), rows, trainer.compute)
        texts = [one.lower(lowering_platforms=("tpu",)).as_text() for one in (trainer.trace(batch), scoring)]
    return [sorted(set(re.findall(r"tpu_custom_call.* -> \(?tensor<(\w+)>", text))) for text in texts]


def staged(shape):
    """Summaries from one batch, and from a smaller one that refills, shrinks and grows its cache."""
    config, mesh = tiny.config(vocab_size=6), make_mesh(json.loads(shape))
    parameters = initialize(config, 0, parameter_shapes(config, mesh))
    model, options = (
        Runner(assemble(config, parameters), mesh, Compute()),
        DecodingOptions(do_sample=True, max_new_tokens=16),
    )
    inputs, kept, keep = tiny.sequences(0, 16, 20, 6), [], programs.select_rows
    found = [model.generate(inputs, options)]
    runner._ACCELERATOR_LONG_WORK, runner._CAPACITY_GRAIN, runner._FEWEST_SEQUENCES = 0, 8, 2
    model._capacities.clear()
    programs.select_rows = lambda state, rows: kept.append(len(rows)) or keep(state, rows)
    found.append(model.generate(inputs, options, batch_size=8))
    return [[best.tokens for (best,) in one] for one in found], kept


def xxl(shape):
    config = read_request(["models/t5_1_1_xxl.gin"]).new_config(32128)
    mesh, compute, lengths = (
        make_mesh(json.loads(shape)),
        Compute("bfloat16", remat="full"),
        Lengths(512, 114),
    )
    trainer = Trainer(config, mesh, compute, Optimizer("adafactor", config))
    traced = trainer.trace(batch_shapes(1024, 1, lengths.features, mesh))
    search = trace_decoding(trainer, 256, 512, BEAMS)
    with jax.set_mesh(mesh):
        lowered = [
            one.lower(lowering_platforms=(name,)).as_text()
            for one in (traced, search)
            for name in ("tpu", "cuda")
        ]
        program = traced.lower().compile()
    gathered = re.findall(r"= \(?\w+\[([\d,]+)\][^=]* all-gather(?:-start)?\(", program.as_text())
    work = Workload(config, lengths, 1024, compute, Optimizer("adafactor", config))
    return {
        "partitions": [re.search(r"num_partitions = (\d+)", text)[1] for text in lowered],
        "largest_gather": max(math.prod(map(int, sizes.split(","))) for sizes in gathered),
        "state": program.memory_analysis().argument_size_in_bytes,
        "working": program.memory_analysis().temp_size_in_bytes,
        "planned": work.memory(Placement(Grid(**mesh.shape), 1, "full")),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
