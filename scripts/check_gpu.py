"""On an NVIDIA GPU: checks cuDNN's attention against the plain form, then runs the benchmark.

It needs no hub and no data, and stops after 8 minutes. Exits with 1 then, or if the kernel is wrong.
"""

import contextlib
import multiprocessing
import os
import signal
import sys

import benchmark
from contest.arena import apart

_MOST_SECONDS = 470
_CASES = {  # queries, keys, whether there is a bias, whether it is causal
    "encoder": (512, 512, True, False),
    "decoder": (114, 114, True, True),
    "cross": (114, 512, False, False),
    "long": (2048, 2048, True, False),
}
_RESULTS = ("output", "queries", "keys", "values", "bias")


def kernel_errors(
    implementation: str, cases: dict[str, tuple[int, int, bool, bool]]
) -> dict[str, list[float]]:
    """On packed rows in bfloat16: the relative errors of the kernel and of the plain form."""
    import dataclasses

    import jax
    import jax.numpy as jnp
    import numpy as np

    from t5x_ru.models.kernels import View, attend_fused
    from t5x_ru.models.positions import by_pair

    def errors(queries: int, keys: int, biased: bool, causal: bool) -> dict[str, list[float]]:
        random = np.random.default_rng(0)
        shapes = [(4, 12, length, 64) for length in (queries, queries, keys, keys)] + [(12, 2 * keys)]
        gradient, *arrays = (jnp.bfloat16(random.normal(size=shape) * 0.7) for shape in shapes)
        # The rows hold 1 to 4 examples, and some padding.
        segments = [
            (np.arange(n) * np.arange(1, 5)[:, None] // n + 1) * (np.arange(n) < 0.9 * n)
            for n in (queries, keys)
        ]
        view = View(jnp.asarray(segments[0]), jnp.asarray(segments[1]), causal)

        def results(dtype: str, fused: bool) -> list[np.ndarray]:
            def attend(
                queries: jax.Array, keys: jax.Array, values: jax.Array, offsets: jax.Array
            ) -> jax.Array:
                length, offsets = keys.shape[2], offsets.astype("float32")
                own = (
                    dataclasses.replace(view, bias=by_pair(offsets, length, length), by_offset=offsets)
                    if biased
                    else view
                )
                return (
                    attend_fused(queries, keys, values, own, implementation)
                    if fused
                    else own.attend(queries, keys, values)
                )

            output, backward = jax.vjp(jax.jit(attend), *(array.astype(dtype) for array in arrays))
            return [np.asarray(one, np.float32) for one in (output, *backward(gradient.astype(dtype)))]

        exact, found = results("float32", False), [results("bfloat16", fused) for fused in (True, False)]
        return {
            name: [float(np.linalg.norm(one[n] - exact[n]) / np.linalg.norm(exact[n])) for one in found]
            for n, name in enumerate(_RESULTS[: 4 + biased])
        }

    return {f"{case}, {name}": pair for case, sizes in cases.items() for name, pair in errors(*sizes).items()}


def is_right(errors: dict[str, list[float]]) -> bool:
    """The kernel may round differently, and little worse."""
    return all(kernel <= max(3 * plain, 0.01) for kernel, plain in errors.values())


def check_and_time() -> None:
    os.setpgrp()
    try:
        errors = apart(kernel_errors, "cudnn", _CASES)
    except (RuntimeError, NotImplementedError, ValueError) as error:
        print(f"cuDNN's attention does not run here: {error}")
        right = False
    else:
        print("| Case, result | cuDNN's error | The plain form's |\n|---|---|---|")
        print(*(f"| {name} | {pair[0]:.4f} | {pair[1]:.4f} |" for name, pair in errors.items()), sep="\n")
        print(f"\ncuDNN's attention is {'right' if (right := is_right(errors)) else 'WRONG'} here.")
    print(flush=True)
    choices = ["--random", "--without", "transformers", "--only", "pretrain", "batch", *["--cudnn"] * right]
    sys.exit(benchmark.main([*choices, *sys.argv[1:]]) or int(not right))


def main() -> int:
    process = multiprocessing.get_context("spawn").Process(target=check_and_time)
    process.start()
    with contextlib.suppress(KeyboardInterrupt):
        process.join(_MOST_SECONDS)
    if process.exitcode is not None:
        return process.exitcode
    assert process.pid
    os.killpg(process.pid, signal.SIGKILL)
    print("Stopped before the end; run scripts/benchmark.py for the rest.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
