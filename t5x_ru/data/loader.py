"""Makes the batches of coming steps with Grain, and has them on the devices before they are needed."""

import contextlib
from collections.abc import Iterator

import grain
import jax

from t5x_ru.data.batch import Batch
from t5x_ru.data.mixing import Mixture
from t5x_ru.sharding import sharding_of


@contextlib.contextmanager
def prefetched_batches(
    stream: Mixture, steps: range, rows: int, microbatches: int, mesh: jax.sharding.Mesh
) -> Iterator[Iterator[Batch]]:
    """Yields the batches of `steps`, counted from 0. Their arrays are [microbatch, row, length]."""
    sharding = sharding_of(mesh, None, "batch")

    def load(step: int) -> Batch:
        batch = stream.batch(step * rows, rows)
        return jax.device_put(
            jax.tree.map(lambda part: part.reshape(microbatches, -1, *part.shape[1:]), batch), sharding
        )

    dataset = grain.MapDataset.range(steps.start, steps.stop).map(load)
    batches = iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(batches):
        yield batches
