"""`make demo`, and the shipped agents that it shows."""

import shutil

import av
import demo
import numpy as np
import pytest
import ship
from PIL import Image
from support import TESTS, checkpoint, results, run, same_weights

import mssa_sac as mssa
import unreal_a3c as unreal


def frames(path):
    with av.open(path) as film:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]).astype(int)


def test_the_demo_writes_its_films_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped = {path: path.stat().st_mtime_ns for path in demo.AGENTS.glob("*/*")}
    demo.main(walker_seconds=0.2, doom_seconds=0.4)
    assert {path: path.stat().st_mtime_ns for path in demo.AGENTS.glob("*/*")} == shipped
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]

    scenes = np.split(frames("runs/demo/walker.mp4"), len(demo.SCENES))
    assert all(np.abs(scene[-1] - scene[0]).max() > 100 for scene in scenes)  # the walker moves
    assert all(np.abs(scene[0] - scenes[0][0]).mean() > 3 for scene in scenes[1:])  # each has another look
    assert Image.open("runs/demo/walker.gif").n_frames == 3 * len(scenes[0])
    assert len(frames("runs/demo/doom.mp4")) == 7


def test_the_large_game_shows_what_the_agent_played(monkeypatch):
    monkeypatch.setattr(demo, "compose", lambda _, panels: panels[0])
    *_, last = demo.doom_scene(unreal.load_agent(unreal.load_checkpoint(demo.AGENTS / "doom")), count=60)
    coarse = [np.array(Image.fromarray(image).resize((21, 21), Image.Resampling.BOX), int) for image in last[1:]]
    assert np.abs(coarse[0] - coarse[1]).mean() < 3


@pytest.mark.parametrize("seconds", [0, float("nan"), 1000])
def test_a_bad_length_is_refused(seconds, tmp_path):
    with pytest.raises(SystemExit, match="--walker-seconds"):
        demo.main(tmp_path, walker_seconds=seconds)


def test_what_is_kept_in_git_is_small():
    assert sum(path.stat().st_size for path in demo.AGENTS.glob("*/*")) < 20e6
    assert (TESTS.parent / "docs" / "pictures" / "walker.gif").stat().st_size < 1.5e6


@pytest.mark.parametrize(("script", "name"), [(mssa, "walker"), (unreal, "doom")])
def test_a_shipped_agent_has_the_weights_that_earned_its_results(script, name, tmp_path):
    folder = shutil.copytree(demo.AGENTS / name, tmp_path / name)
    script.write_results(folder / "results.json", script.load_checkpoint(folder), {})
    assert results(folder)["weights"] == results(demo.AGENTS / name)["weights"]
    assert f"python {script.__name__}.py" in (folder / "command.txt").read_text()


@pytest.mark.parametrize("script", [mssa, unreal])
def test_shipping_keeps_the_weights_and_eval_opens_them(script, tmp_path):
    ship.main(source := TESTS / "fixtures" / f"{script.__name__}_v1", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint.pt", "results.json", "command.txt"}
    assert same_weights(source, tmp_path) and "optimizer" not in checkpoint(tmp_path)
    run(script, "--eval", tmp_path, "--eval-episodes", 1)
    assert len(results(tmp_path)["history"][-1]["returns"]) == 1


def test_rounded_weights_do_not_keep_the_old_scores(tmp_path):
    ship.main(source := TESTS / "fixtures" / "unreal_a3c_v1", tmp_path, half=True)
    rounded = checkpoint(tmp_path)["agent"]
    assert all(rounded[name].equal(weight.half().float()) for name, weight in checkpoint(source)["agent"].items())
    assert results(tmp_path)["eval"] == {}


def test_shipping_does_not_overwrite_a_run(tmp_path):
    folder = shutil.copytree(TESTS / "fixtures" / "unreal_a3c_v1", tmp_path / "run")
    with pytest.raises(SystemExit, match="would overwrite"):
        ship.main(folder, folder)
    assert "optimizer" in checkpoint(folder)
