from pathlib import Path

import jax.numpy as jnp
import pytest

from t5x_ru.checkpoints.store import Checkpoints, Progress, State
from t5x_ru.errors import UserError


def save_all(folder, *progresses):
    checkpoints = Checkpoints(folder)
    with checkpoints.writer() as writer:
        for progress in progresses:
            writer.save(State({"w": jnp.full(3, progress.step)}, {"m": jnp.zeros(3)}), progress)
    return checkpoints


def scored(step, score, fingerprint="a"):
    return Progress(step, score=score, fingerprint=fingerprint)


def test_the_latest_two_the_best_and_milestones_are_kept(tmp_path):
    history = (
        scored(1, -3),
        Progress(2, milestone=True),
        scored(3, -1),
        scored(4, -2),
        Progress(5),
        Progress(10),
    )
    checkpoints = save_all(tmp_path, *history)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "2", "3", "5"]
    assert checkpoints.best().step == 3
    assert checkpoints.read(3, "parameters", {"w": jnp.zeros(3, int)})["w"].tolist() == [3, 3, 3]


def test_scores_by_another_validation_neither_compete_nor_evict(tmp_path):
    checkpoints = save_all(tmp_path, scored(1, 90), scored(2, 5, "b"), scored(3, 5, "b"), scored(4, 1, "b"))
    assert checkpoints.steps() == [1, 3, 4]
    assert checkpoints.best().step == 3


def test_an_unfinished_save_is_no_checkpoint_and_is_cleared(tmp_path):
    (tmp_path / "7.orbax-checkpoint-tmp").mkdir()
    assert Checkpoints(tmp_path).steps() == []
    save_all(tmp_path, Progress(1))
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


@pytest.mark.parametrize("name", ["run [2]", "a*b?", "мой запуск", "100% #1|x", "{a,b}", "gs:x"])
def test_any_folder_name_serves(tmp_path, name):
    checkpoints = save_all(tmp_path / name, Progress(1), Progress(2), Progress(3))
    assert checkpoints.steps() == [2, 3]
    assert checkpoints.read(2, "parameters", {"w": jnp.zeros(3, int)})["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:10])])
def test_a_damaged_checkpoint_is_named(tmp_path, damage):
    checkpoints = save_all(tmp_path, Progress(1))
    damage(tmp_path / "1" / "parameters" / "w" / "c" / "0")
    with pytest.raises(UserError, match="1 is damaged"):
        checkpoints.read(1, "parameters", {"w": jnp.zeros(3, int)})


@pytest.mark.parametrize("asked", [{"v": jnp.zeros(3, int)}, {"w": jnp.zeros(4, int)}])
def test_an_array_that_is_missing_or_of_another_shape_is_never_made_up(tmp_path, asked):
    with pytest.raises(UserError, match="1 is damaged"):
        save_all(tmp_path, Progress(1)).read(1, "parameters", asked)


def test_a_checkpoint_is_committed_even_if_no_old_one_can_be_removed(tmp_path, monkeypatch, caplog):
    def refuse(folder):
        raise PermissionError(folder)

    monkeypatch.setattr("t5x_ru.checkpoints.store.remove_folder", refuse)
    assert save_all(tmp_path, *map(Progress, [1, 2, 3])).steps()[-2:] == [2, 3]
    assert "could not be removed" in caplog.text
