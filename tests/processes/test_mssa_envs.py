"""MSSA's simulators and test environments."""

import itertools
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from dm_control import suite
from support import write_clip
from torch.nn import functional as F

import mssa_sac as m

SMALL = {"render_size": 48, "crop_size": 44, "eval_episodes": 2}


def rollout(args, mode="train", episode=0):
    with closing(m.TestEnv(args, mode)) as env:
        first = env.reset(episode)
        frames, rewards = zip(*(env.step(torch.full((env.num_actions,), 0.5)) for _ in range(3)), strict=True)
        return torch.stack([first, *frames]), rewards, env.physics.get_state().tolist()


def test_modes_change_pixels_and_not_physics(tmp_path):
    write_clip(tmp_path / "clip.mp4", [(255, 0, 0), (0, 0, 255)])
    args = m.Args(video_dir=str(tmp_path), **SMALL)
    runs = {mode: rollout(args, mode) for mode in ("train", "color_easy", "color_hard", "video", "video_hard")}
    for (frames, *physics), (other_frames, *other_physics) in itertools.combinations(runs.values(), 2):
        assert physics == other_physics
        assert (frames != other_frames).float().mean() > 0.2
    sky = runs["video"][0][:, :, 0, 0].float()  # one frame of the clip a step, looped
    torch.testing.assert_close(sky, torch.tensor([[255.0, 0, 0], [0, 0, 255]] * 2), atol=8, rtol=0)
    floors = [runs[mode][0][0, :, -1, 0].tolist() for mode in ("video", "video_hard")]
    assert floors[0][0] < 100 and floors[1] == pytest.approx([255, 0, 0], abs=8)
    assert not rollout(args, "color_hard", episode=1)[0][0, :, 0, 0].equal(runs["color_hard"][0][0, :, 0, 0])


@pytest.mark.parametrize(
    ("name", "videos"),
    [
        ("cartpole-balance", ["video", "video_hard"]),
        ("reacher-easy", ["video_hard"]),
        ("pendulum-swingup", ["video_hard"]),
    ],
)
def test_a_video_counts_only_where_it_fills_the_picture(tmp_path, name, videos):
    write_clip(tmp_path / "clip.mp4", [(255, 0, 0)])
    assert m.find_modes(m.Args(env=name, video_dir=tmp_path, **SMALL))[3:] == videos


@pytest.mark.parametrize("name", ["manipulator-bring_ball", "stacker-stack_2", "quadruped-escape"])
def test_a_backdrop_that_cannot_be_keyed_is_refused(tmp_path, name):
    write_clip(tmp_path / "clip.mp4", [(255, 0, 0)])
    with pytest.raises(SystemExit, match=f"hardly show in {name}"):
        m.main(["--env", name, "--video-dir", str(tmp_path), "--run-dir", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()


def test_a_small_frame_is_no_greener_than_the_papers_made_small(tmp_path):
    write_clip(tmp_path / "clip.mp4", [(128, 128, 128)])

    def pole(size):
        """The mean of green less red in the pole's columns, which is negative for an orange pole."""
        frame = rollout(m.Args(env="cartpole-balance", video_dir=tmp_path, render_size=size), "video")[0][0]
        red, green, _ = F.interpolate(frame[None].float(), 48, mode="area")[0, :, 14:22, 20:28]
        return (green - red).mean()

    assert pole(48) <= pole(100) + 0.5 < 0


@pytest.mark.parametrize("call", ["mssa_sac.choose_renderer()", "unreal_a3c.choose_renderer()"])
def test_triton_would_load_before_opengl(call):
    order = "order = list(sys.modules).index; assert order('torch._dynamo') < order('OpenGL')"
    code = f"import sys, {call.split('.')[0]}; {call}; {order}"
    assert subprocess.call([sys.executable, "-c", code], cwd=Path(m.__file__).parent) == 0


@pytest.mark.parametrize("name", ["walker-walk", "fish-swim", "quadruped-walk", "reacher-easy"])
def test_frames_and_actions_are_dm_controls_own(name):
    reference = suite.load(*name.split("-"))
    reference.task.random.seed([1, 0, 0])
    reference.reset()
    for _ in range(4):
        reference.step(reference.action_spec().maximum)
    expected = reference.physics.render(100, 100, camera_id=2 if name == "quadruped-walk" else 0)
    reference.physics.free()
    with closing(m.TestEnv(m.Args(env=name), "train")) as env:
        env.paint()  # the default colours must be the suite's
        env.reset(0, evaluation=False)
        frame, _ = env.step(torch.ones(env.num_actions))
    np.testing.assert_array_equal(frame.permute(1, 2, 0), expected)


@pytest.mark.parametrize("name", [f"{domain}-{task}" for domain, task in suite.ALL_TASKS if domain != "lqr"])
def test_an_episode_of_any_task_depends_on_its_number_alone(name):
    with closing(m.PixelEnv(m.Args(env=m.find_task(name), **SMALL))) as env:
        assert env.sim._step_limit == pytest.approx(1000)
        outcomes = []
        for episode in (5, 6, 5):
            env.reset(episode)
            frame, reward = env.step(torch.full((env.num_actions,), 0.3))
            outcomes.append((frame.tolist(), reward, env.physics.get_state().tolist()))
    assert outcomes[0] == outcomes[2] != outcomes[1]


def test_an_episode_ends_with_its_last_step_whatever_the_repeat():
    with closing(m.PixelEnv(m.Args(env="cartpole-balance", action_repeat=300, **SMALL))) as env:
        env.reset(0)
        for _ in range(env.horizon):
            env.step(torch.zeros(1))
        assert (env.horizon, env.physics.time()) == (4, pytest.approx(10))


def test_divergence_names_its_cause():
    with closing(m.PixelEnv(m.Args(**SMALL))) as env:
        env.reset(0)
        with pytest.raises(SystemExit, match="action is not finite"):
            env.step(torch.full((6,), torch.nan))
        env.physics.data.qvel[:] = 1e30
        with pytest.raises(SystemExit, match="physics diverged"):
            env.step(torch.zeros(6))


@pytest.mark.parametrize(
    "name", ["walker-walk-v0", "walker_walk", "Walker-Walk", "dm_control/walker-walk-v0", " walker walk"]
)
def test_task_names_as_peers_spell_them(name):
    assert m.find_task(name) == "walker-walk"


def test_clip_folders_as_people_have_them(tmp_path):
    (folder := tmp_path / "mes vidéos [2]").mkdir()
    write_clip(folder / "a plage.MOV", [(255, 0, 0)] * 30, width=30, height=200)
    write_clip(folder / "b.webm", [(0, 0, 255)], width=17, height=9, codec="libvpx")
    for other in ("notes.txt", "._a plage.MOV", "Thumbs.db"):
        (folder / other).write_text("not a clip")
    (folder / "old.mp4").mkdir()
    clips = [m.load_clip(path, length=20, size=48, zoom=3) for path in m.find_clips(folder)]
    assert [tuple(clip.shape) for clip in clips] == [(20, 3, 48, 48), (1, 3, 48, 48)]
    assert [clip[0, :, 9, 9].argmax() for clip in clips] == [0, 2]
    (folder / "c.mp4").write_text("torn")
    with pytest.raises(SystemExit, match="c.mp4 cannot be played"):
        m.find_modes(m.Args(video_dir=folder))


def test_gymnasium_actions_span_the_bounds_and_episodes_end():
    with closing(m.make_env(m.Args(env="Pendulum-v1", action_repeat=3, **SMALL))) as env:
        assert env.reset(0).shape == (3, 48, 48)
        env.step(torch.tensor([-0.5]))
        assert env.sim.unwrapped.last_u == -1  # its torque lies in [-2, 2]
        rewards, _ = m.play(env, lambda obs: torch.zeros(1, 1), episode=0)
        assert (len(rewards), env.repeated, env.terminated, env.truncated) == (67, 2, False, True)  # 200 steps
