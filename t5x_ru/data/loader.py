"""Makes the batches of coming steps with Grain, and has them on the devices before they are needed."""

import contextlib
import functools
import math
import os
import signal
from collections.abc import Callable, Generator, Iterator
from multiprocessing import resource_tracker, spawn
from typing import Any
from unittest import mock

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from t5x_ru.data.batch import Batch, Features, Prepare, make_batch
from t5x_ru.data.mixing import Mixture
from t5x_ru.data.stream import Cursor, Share
from t5x_ru.io.processes import count_cores, start_worker_process
from t5x_ru.parallel import hosts
from t5x_ru.parallel.sharding import sharding_of

_MOST_WORKERS = 8


def batch_shapes(rows: int, microbatches: int, features: Features, mesh: jax.sharding.Mesh) -> Batch:
    """Describes a step's arrays. They are [microbatch, row, length], with rows spread over the devices."""
    shape, sharding = (microbatches, rows // microbatches), sharding_of(mesh, None, "batch")
    return jax.tree.map(
        lambda part: jax.ShapeDtypeStruct(shape + part.shape[1:], part.dtype, sharding=sharding),
        make_batch([[]], features),
    )


def default_workers(stream: Mixture, mesh: jax.sharding.Mesh) -> int:
    """A CPU needs its cores to train, and from a bucket each worker would fetch the same blocks again."""
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    return 0 if is_cpu or stream.is_remote else min(count_cores() // 4, _MOST_WORKERS)


@contextlib.contextmanager
def prefetched_batches(
    stream: Mixture,
    steps: range,
    batch_of: Callable[[int], int],
    shapes: Batch,
    features: Features,
    prepare: Prepare,
    workers: int = 0,
) -> Iterator[Iterator[tuple[Batch, list[Cursor]]]]:
    """Yields each step's batch, and where the stream then stands. A host makes only its own rows.

    `workers` are processes that take the steps in turn. With none, a thread of this one makes them all.
    """
    if jax.process_count() > 1 and any(hosts.gather(stream.is_remote)):
        with contextlib.closing(_exchanged(stream, steps, batch_of, shapes, features, prepare)) as batches:
            yield batches
        return
    grid, sharding = shapes["inputs"].shape[:2], shapes["inputs"].sharding
    offsets = np.arange(np.prod(grid)).reshape(grid)
    parts = {repr(index): offsets[index] for index in sharding.addressable_devices_indices_map(grid).values()}

    def make(step: int) -> tuple[dict[str, Batch], list[Cursor]]:
        made = {}
        for key, own in parts.items():
            rows = stream.batch(
                ((batch_of(step) - 1) * offsets.size + own).ravel().tolist(), features, prepare
            )
            made[key] = {name: array.reshape(own.shape + array.shape[1:]) for name, array in rows.items()}
        return made, stream.cursors

    def place(made: tuple[dict[str, Batch], list[Cursor]]) -> tuple[Batch, list[Cursor]]:
        return hosts.spread(shapes, sharding, lambda index: made[0][repr(index)]), made[1]

    with contextlib.closing(_prefetched(steps, make, place, min(workers, len(steps)))) as batches:
        yield batches


def _exchanged(
    stream: Mixture,
    steps: range,
    batch_of: Callable[[int], int],
    shapes: Batch,
    features: Features,
    prepare: Prepare,
) -> Generator:
    """Each host fetches a share of a bucket's blocks and makes their rows, and the devices exchange those.

    A host's rows stand in a whole batch of zeros, so the sum over the hosts is the batch.
    """
    stream.share(Share(jax.process_index(), jax.process_count()))
    grid, mesh = shapes["inputs"].shape[:2], shapes["inputs"].sharding.mesh
    size, (first, *others) = math.prod(grid), mesh.local_devices
    zeros = {
        name: [jax.device_put(np.zeros((1, *one.shape), one.dtype), device) for device in others]
        for name, one in shapes.items()
    }

    def make(step: int) -> tuple[Batch, list[Cursor]]:
        rows = [*map(stream.row, range((batch_of(step) - 1) * size, batch_of(step) * size))]
        batch = make_batch(rows, features, prepare)
        for array in batch.values():
            array[[not row for row in rows]] = 0
        return batch, stream.cursors

    def place(made: tuple[Batch, list[Cursor]]) -> tuple[Batch, list[Cursor]]:
        by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return {
            name: jax.make_array_from_single_device_arrays(
                (mesh.size, *one.shape),
                by_device,
                [jax.device_put(made[0][name].reshape(1, *one.shape), first), *zeros[name]],
            )
            for name, one in shapes.items()
        }, made[1]

    summed = jax.jit(
        lambda parts: {name: part.sum(0).astype(part.dtype) for name, part in parts.items()},
        out_shardings=shapes["inputs"].sharding,
    )
    with contextlib.closing(_prefetched(steps, make, place, 0)) as batches:
        # The sum runs in the caller's thread, so that every host starts it between the same two steps.
        yield from ((summed(parts), cursors) for parts, cursors in batches)


def _prefetched(
    steps: range, make: Callable[[int], Any], place: Callable[[Any], Any], workers: int
) -> Generator:
    """Yields `place(make(step))` for each step. Only `make` runs in the workers."""
    dataset = (
        grain.MapDataset.range(steps.start, steps.stop).map(make).to_iter_dataset(grain.ReadOptions(0, 0))
    )
    with contextlib.ExitStack() as stack:
        if workers:
            stack.enter_context(mock.patch.object(spawn, "get_preparation_data", _without_main))
            dataset = dataset.mp_prefetch(
                grain.MultiprocessingOptions(workers, per_worker_buffer_size=2),
                functools.partial(_start_worker, os.getpid()),
            )
            # Shared memory is scarce in containers, and a CPU's arrays would go on using it.
            dataset = grain.experimental.WithOptionsIterDataset(
                dataset, grain.experimental.DatasetOptions(min_shm_size=1 << 62)
            )
            resource_tracker.ensure_running()  # starting it would unblock the signals
        # Threads and workers inherit the mask, so no signal ends a worker before it can ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            batches: Any = iter(
                grain.experimental.ThreadPrefetchIterDataset(dataset.map(place), prefetch_buffer_size=4)
            )
            stack.callback(batches.close)
            batches.start_prefetch()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield from batches


def _without_main(
    name: str, prepare: Callable[[str], dict[str, Any]] = spawn.get_preparation_data
) -> dict[str, Any]:
    """Keeps a worker from running the caller's script again, which may have no `__main__` guard."""
    is_ours = name.startswith("grain-")
    return {
        key: value for key, value in prepare(name).items() if not (is_ours and key.startswith("init_main"))
    }


def _start_worker(parent: int, worker: int, workers: int) -> None:
    jax.config.update("jax_platforms", "cpu")  # the accelerators are the parent's
    start_worker_process(parent)
