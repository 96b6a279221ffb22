"""The hosts of a job: joining them, and what they must tell each other. One host alone needs none of it."""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_ru.errors import SharedError, UserError, explain
from t5x_ru.io.storage import write_file
from t5x_ru.parallel.slurm import local_gpus

_SILENCE_SECONDS = 60  # after which a host counts as lost, and the others end
_FAILING_SECONDS = 10  # that a host waits after a user's error


def join(address: str | None, count: int | None, index: int | None, detect: bool) -> None:
    """Joins the other hosts. With `detect`, JAX asks the TPU pod or Slurm for what is not given."""
    # That service would take SIGTERM for itself, and it knows no Ctrl-C. `Vote` serves for both.
    jax.config.update("jax_enable_preemption_service", False)
    on_loopback = address is not None and address.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            local_device_ids=local_gpus() if detect else None,
            cluster_detection_method=None if detect else "deactivate",
            heartbeat_timeout_seconds=_SILENCE_SECONDS,
            coordinator_bind_address=address if on_loopback else None,
        )
    except ValueError as error:
        raise UserError(
            f"The hosts of this job cannot be found ({error}); outside a TPU pod or Slurm, give "
            "--coordinator-address, --process-count and --process-index."
        ) from None


def leave() -> None:
    """Waits until every host is ready to end, so that none takes another's exit for a crash."""
    jax.distributed.shutdown()


def leave_if_all_fail() -> None:
    """Gives the other hosts a moment to meet the same error, so that each can report it before any exits."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # they are busy, or waiting for this one
        _coordinator().wait_at_barrier("t5x_ru/failed", 1000 * _FAILING_SECONDS)
        leave()


def _coordinator() -> Any:
    from jax._src.distributed import global_state  # its client has no public name

    return global_state.client


def is_first() -> bool:
    """Tells whether this is the host that writes logs, results and the run's small files."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Returns every host's `value`, as JSON carries it, in the hosts' order. All must call it."""
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    if jax.process_count() == 1:
        return [json.loads(encoded.tobytes())]
    sizes = multihost_utils.process_allgather(np.int32(len(encoded)))
    capacity = 256 << (int(sizes.max()) // 256).bit_length()  # few shapes, so few compilations
    rows = multihost_utils.process_allgather(np.pad(encoded, (0, capacity - len(encoded))))
    return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes a block that fails on any host fail on all, so that none waits. No host may wait inside it."""
    if jax.process_count() == 1:
        yield
        return
    problem = None
    try:
        yield
    except Exception as error:
        if (problem := explain(error)) is None:
            raise
    problems = gather(problem)
    for index, problem in enumerate(problems):
        if problem:
            raise SharedError(problem if all(problems) or not index else f"On host {index}: {problem}")


def see_folder(folder: Path) -> list[bool]:
    """Tells for each host whether it sees what the first writes in `folder`. All must call it."""
    probe = folder / f".probe-{gather(uuid.uuid4().hex)[0]}"
    with together():
        if is_first():
            write_file(probe, "")
    seen = gather(probe.exists())
    with together():
        if is_first():
            probe.unlink()
    return seen


def first_claim(name: str, value: str | None) -> str | None:
    """Offers `value` under `name`, and returns the first that any host has offered. It uses no device."""
    if jax.process_count() == 1:
        return value
    store = _coordinator()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host came first
        if value:
            store.key_value_set(f"t5x_ru/{name}", value)
    try:
        return store.key_value_try_get(f"t5x_ru/{name}")
    except jax.errors.JaxRuntimeError as error:
        if str(error).startswith("NOT_FOUND"):
            return None
        raise


class Vote:
    """Tells all hosts, at the same step, that one of them wants to stop."""

    def __init__(self, mesh: Mesh) -> None:
        self._shape, self._spread = (mesh.size,), NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count = jax.jit(jnp.any, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._pending: jax.Array | None = None

    def __call__(self, wish: bool) -> bool:
        """The result is that of the call before, so that no device waits for it."""
        if jax.process_count() == 1:
            return wish
        wishes = jax.make_array_from_callback(self._shape, self._spread, lambda _: np.array([wish]))
        earlier, self._pending = self._pending, self._count(wishes)
        return earlier is not None and bool(earlier)


def spread(shapes: Any, sharding: NamedSharding, make: Callable[[Any], Any]) -> Any:
    """Spreads a tree of arrays over the devices.

    `make` gives the tree's part at an index, for our devices alone.
    """
    leaves, structure = jax.tree.flatten(shapes)
    named = len(sharding.spec)
    places = sharding.addressable_devices_indices_map(leaves[0].shape[:named])
    distinct = {repr(index): index for index in places.values()}
    parts = {key: jax.tree.leaves(make(index)) for key, index in distinct.items()}
    return jax.tree.unflatten(
        structure,
        [
            jax.make_array_from_single_device_arrays(
                leaf.shape,
                sharding,
                [jax.device_put(parts[repr(index)][number], device) for device, index in places.items()],
            )
            for number, leaf in enumerate(leaves)
        ],
    )


def collect(arrays: Any) -> Any:
    """Returns a tree of small arrays, whole on every host."""
    if jax.process_count() == 1:
        return jax.device_get(arrays)
    return multihost_utils.process_allgather(arrays, tiled=True)
