"""The pictures that explain a run."""

import pictures
import pytest
import torch
from matplotlib.image import imread
from support import TESTS, TINY, write_clip

import mssa_sac as mssa
import unreal_a3c as unreal


def test_pictures_of_released_runs(tmp_path):
    for script in ("mssa_sac", "unreal_a3c"):
        pictures.main(TESTS / "fixtures" / f"{script}_v1", tmp_path)
    shown = {path.stem: imread(path) for path in tmp_path.iterdir()}
    assert set(shown) == {"environments", "batch", "pixel_control"}
    assert all((image[..., 0] != image[..., 2]).mean() > 0.2 for image in shown.values())  # coloured: not empty axes


def test_a_clip_adds_the_video_environments(tmp_path):
    write_clip(tmp_path / "red.mp4", [(255, 0, 0)])
    panels = pictures.mssa_pictures(mssa.Agent(TINY, num_actions=6), tmp_path)["environments"].axes
    assert [panel.get_title() for panel in panels] == ["train", "color_easy", "color_hard", "video", "video_hard"]
    assert panels[-1].images[0].get_array()[0, 0].tolist() == pytest.approx([255, 0, 0], abs=8)


def test_watching_is_the_scripts_own_evaluation():
    args = mssa.Args(**vars(TINY) | {"env": "cartpole-balance", "action_repeat": 100})
    agent, env = mssa.Agent(args, num_actions=1), mssa.make_env(args, "color_hard")
    rewards, frames = mssa.play(env, agent.act, episode=0)
    *_, (stack, score) = pictures.watch(env, agent.act)
    env.close()
    assert score == pytest.approx(sum(rewards)) and stack.equal(torch.cat(frames[-3:]))


def test_a_run_without_pixel_control_is_refused():
    with pytest.raises(SystemExit, match="without pixel control"):
        pictures.unreal_pictures(unreal.Agent(unreal.Args(lambda_pc=0, hidden_size=8), num_actions=3))
