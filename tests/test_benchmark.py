import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark import agreement
from benchmarks.cases import Case


def test_outputs_that_differ_do_not_agree():
    case = Case("", {}, 1, "")
    assert agreement(case, [[5, 1], [6, 1]], [[5, 1], [7, 1]]) == (False, "1 of 2 as ours")
    assert agreement(case, 2.0, 2.0001)[0] and not agreement(case, 2.0, 2.01)[0]


@pytest.mark.slow
def test_it_runs_without_a_hub_and_the_libraries_agree(tmp_path):
    script, out = Path(__file__).parents[1] / "scripts" / "benchmark.py", tmp_path / "figures.json"
    choices = ["--only", "single", "pretrain", "--without", "transformers, compiled", "CTranslate2 int8"]
    choices.append("t5x_ru bfloat16")
    subprocess.run([sys.executable, script, "--random", "--rounds", "1", "--json", out, *choices], check=True)
    lines = json.loads(out.read_text())["lines"]
    assert [line["library"] for line in lines] == [
        "t5x_ru",
        "t5x_ru int8",
        "transformers",
        "CTranslate2",
        "t5x_ru",
        "transformers",
    ]
    assert all(line["agrees"] for line in lines if line["library"] == "transformers")
