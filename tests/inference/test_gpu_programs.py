"""The engine's programs compile for an H100, and change the KV cache in place."""

import re
import subprocess
import sys

import pytest

SCRIPT = "scripts/compile_engine.py"


@pytest.mark.skipif(sys.platform != "linux", reason="XLA's CUDA compiler is for Linux")
@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype", "int8", "--beams", "1", "--draft", "7"],
        pytest.param(["--beams", "4"], marks=pytest.mark.slow),
        pytest.param(["--beams", "12"], marks=pytest.mark.slow),
    ],
)
def test_joining_a_batch_moves_far_less_than_copying_it(stand_in, pytestconfig, monkeypatch, flags):
    monkeypatch.setenv("JAX_PLATFORMS", "")
    command = [sys.executable, pytestconfig.rootpath / SCRIPT, stand_in("mt5"), "--rows", "2048", *flags]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    moved = {name: int(size.replace(",", "")) for name, size in re.findall(r"`(\w+)` \| ([\d,]+)", printed)}
    assert moved.keys() == {"prefill", "unpack", "empty_state", "join", "select_rows", "advance"}
    assert 20 * moved["join"] < moved["select_rows"]
