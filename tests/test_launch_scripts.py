"""The launch scripts, against stand-ins for gcloud and srun that only run what they are given."""

import os
import subprocess
from pathlib import Path

import pytest

STAND_INS = {
    "gcloud": 'bash -c "${@: -1}\nwait"',
    "srun": 'shift; "$@"',
    "python3.11": ":",
    "t5x_ru_env/bin/pip": ":",
    **dict.fromkeys(["t5x-ru", "t5x_ru_env/bin/t5x-ru"], 'printf "%s\\n" "$@" >~/arguments'),
}


@pytest.mark.parametrize("script", ["launch_tpu.sh", "launch_slurm.sh"])
def test_the_arguments_arrive_as_typed(tmp_path, script):
    (tmp_path / "t5x_ru_env/bin").mkdir(parents=True)
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    arguments = ["finetune", "--gin.MESH={'fsdp': -1}", "--prefix", 'кратко: $HOME; `id` "']
    places = {
        "HOME": str(tmp_path),
        "PATH": f"{tmp_path}:{os.defpath}",
        "TPU": "a",
        "ZONE": "b",
        "PACKAGE": "c",
    }
    subprocess.run([Path(__file__).parents[1] / "scripts" / script, *arguments], env=places, check=True)
    assert (tmp_path / "arguments").read_text(encoding="utf-8").splitlines() == [*arguments, "--distributed"]
