"""Real runs of MSSA: finished, stopped, killed and resumed."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from support import (
    FOREVER,
    MSSA,
    TESTS,
    checkpoint,
    curve,
    events,
    finish,
    results,
    run,
    same_weights,
    wait_for_step,
    write_clip,
)

import mssa_sac


def test_mssa_trains_and_evaluates_alone_in_a_folder(start, tmp_path):
    write_clip(tmp_path / "clip.mp4", [(255, 0, 0)] * 3)
    flags = "--total_timesteps 30 --env-id Cartpole_Balance --eval-episodes 2 --capture-video --exp-name a/<b>|c"
    output = finish(start(mssa_sac, *MSSA, *flags.split(), "--video-dir", tmp_path))
    assert [line.split(":")[0] for line in output.splitlines()[:3]] == ["device", "precision", "renderer"]
    assert "Traceback" not in output and "\x1b" not in output and "color_hard" in output
    [folder] = start.folder.glob("runs/cartpole-balance__a_<b>|c__1__*")
    first, modes = results(folder), ["train", "color_easy", "color_hard", "video", "video_hard"]
    assert (first["step"], first["sim_steps"], list(first["eval"])) == (30, 3000, modes)
    assert checkpoint(folder)["updates"] == 5 + 18
    assert {
        "charts/SPS",
        "losses/critic_loss",
        "losses/curl_loss",
        "accuracy/curl",
        "gradient_share/rotation",
        "eval/video_hard",
    } < set(events(folder).Tags()["scalars"])
    table = events(folder).Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    assert b"|exp_name|a/&#60;b&#62;&#124;c|" in table
    for mode in modes:
        assert len(list(av.open(folder / "videos" / f"{mode}.mp4").decode(video=0))) == 11

    shutil.rmtree(folder / "resume")
    run(mssa_sac, "--eval", folder, "--eval-episodes", 1)
    assert results(folder)["eval"] == first["eval"]
    assert results(folder)["history"][len(modes)]["returns"] == first["eval"]["train"]["returns"][:1]


def test_a_paper_size_run_on_a_cpu_names_its_hours_and_the_preset(tmp_path, capsys):
    flags = "--env walker-walk --lambda-rot 1e-3 --device cpu --eval-episodes 0 --batch-size 4 --first-updates 2"
    run(mssa_sac, *flags.split(), "--learning-starts", 3, "--total-timesteps", 5, "--run-dir", tmp_path)
    assert "hours or more. `--preset quick`" in capsys.readouterr().out
    assert checkpoint(tmp_path)["updates"] == 4
    assert (tmp_path / "checkpoint.pt").stat().st_size < 60e6


@pytest.mark.parametrize("mode", ["joint", "separate"])
def test_mssa_resumed_at_any_step_ends_with_the_same_weights(tmp_path, mode):
    flags = [*MSSA, "--device", "cpu", "--lambda-mode", mode, "--run-dir"]
    run(mssa_sac, *flags, whole := tmp_path / "whole", "--total-timesteps", 75)
    run(mssa_sac, *flags, pieces := tmp_path / "pieces", "--total-timesteps", 3)
    for step in (12, 13, 20, 21, 64, 75):  # as learning starts, at an episode's end, and over a whole turn of the ring
        run(mssa_sac, "--resume", pieces, "--total-timesteps", step, "--device", "cpu")
    assert same_weights(whole, pieces)
    assert curve(whole) == curve(pieces)
    assert len(list((pieces / "resume").iterdir())) == 3  # one state, and the replay files still in the ring
    run(mssa_sac, *flags, other := tmp_path / "other", "--total-timesteps", 75, "--seed", 2)
    assert not same_weights(whole, other)


@pytest.mark.parametrize(
    ("number", "code", "extra"),
    [(signal.SIGKILL, -9, []), (signal.SIGINT, 130, ["--first-updates", 600])],
)
def test_mssa_survives_a_signal(start, tmp_path, number, code, extra):
    flags = [*MSSA, *extra, "--device", "cpu", "--run-dir"]
    process = start(mssa_sac, *flags, cut := tmp_path / "cut", *FOREVER)
    wait_for_step(cut, 12 if extra else 30)  # the first is in the midst of the first updates
    process.send_signal(number)
    assert "Traceback" not in finish(process, code)
    total = checkpoint(cut)["step"] + 25
    run(mssa_sac, "--resume", cut, "--total-timesteps", total, "--device", "cpu")
    run(mssa_sac, *flags, whole := tmp_path / "whole", "--total-timesteps", total)
    assert same_weights(whole, cut)
    assert curve(whole) == curve(cut)


def test_mssa_resumes_in_plain_fp32(tmp_path):
    run(mssa_sac, *MSSA, "--total-timesteps", 20, "--run-dir", fast := tmp_path / "fast")
    plain = shutil.copytree(fast, tmp_path / "plain")
    run(mssa_sac, "--resume", fast, "--total-timesteps", 22)
    run(mssa_sac, "--resume", plain, "--total-timesteps", 22, "--no-accelerate")
    assert results(plain)["machine"]["precision"] == "fp32"
    torch.testing.assert_close(checkpoint(plain)["agent"], checkpoint(fast)["agent"], atol=5e-4, rtol=0)


def test_mssa_divergence_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    run(mssa_sac, *MSSA, "--total-timesteps", 20, "--run-dir", tmp_path)
    monkeypatch.setattr(mssa_sac, "rotation_loss", lambda logits, turns: logits.sum() * torch.nan)
    with pytest.raises(SystemExit, match="`rotation` is not finite"):
        run(mssa_sac, "--resume", tmp_path, "--total-timesteps", 40, "--checkpoint-seconds", 1e-6)
    assert checkpoint(tmp_path)["step"] < 23
    assert all(tensor.isfinite().all() for tensor in checkpoint(tmp_path)["agent"].values())


def test_other_clips_take_no_score_away(tmp_path):
    for name, color in (("red", (255, 0, 0)), ("blue", (0, 0, 255))):
        (tmp_path / name).mkdir()
        write_clip(tmp_path / name / "video0.mp4", [color])
    flags = ["--total-timesteps", 20, "--eval-episodes", 2, "--video-dir", tmp_path / "red"]
    run(mssa_sac, *MSSA, *flags, "--run-dir", folder := tmp_path / "run")
    red = results(folder)["eval"]["video"]
    run(mssa_sac, "--eval", folder, "--eval-episodes", 1, "--video-dir", tmp_path / "blue" / "video0.mp4")
    first, blue = (score for score in results(folder)["history"] if score["mode"] == "video")
    assert blue["clips"] == red["clips"] and blue["clips_id"] != red["clips_id"]
    assert results(folder)["eval"]["video"] == first == red


def test_a_robust_run_scores_its_teacher_as_a_plain_run_would(tmp_path):
    flags = [*MSSA, "--total-timesteps", 30, "--eval-episodes", 1, "--device", "cpu", "--run-dir"]
    run(mssa_sac, *flags, tmp_path / "plain")
    run(mssa_sac, *flags, tmp_path / "robust", "--robust")
    plain, robust = (results(tmp_path / name)["eval"] for name in ("plain", "robust"))
    assert robust["teacher/color_hard"]["returns"] == plain["color_hard"]["returns"] != robust["color_hard"]["returns"]


@pytest.mark.parametrize(
    ("env", "repeat", "mode"),
    [("cartpole-balance", 100, "color_hard"), ("InvertedPendulum-v5", 1, "train"),
     ("gymnasium.envs:Pendulum-v1", 20, "train")],
)  # fmt: skip
def test_watching_and_resuming_change_no_weight(tmp_path, env, repeat, mode):
    flags = [*MSSA, "--env", env, "--action-repeat", repeat, "--device", "cpu", "--run-dir"]
    run(mssa_sac, *flags, whole := tmp_path / "whole", "--total-timesteps", 45)
    run(mssa_sac, *flags, watched := tmp_path / "watched", "--total-timesteps", 27, "--eval-every", 20)
    run(mssa_sac, "--resume", watched, "--total-timesteps", 45, "--device", "cpu", "--eval-episodes", 2)
    assert same_weights(whole, watched) and curve(whole) == curve(watched)
    points = events(watched).Scalars(f"eval/{mode}")
    assert [point.step for point in points] == [20, 40, 45]
    assert points[-1].value == pytest.approx(results(watched)["eval"][mode]["mean"])


class Fuse:
    """An environment in NumPy alone. Odd episodes end in a terminal at their second step, even ones by the horizon."""

    num_actions, horizon = np.int64(1), np.int64(3)
    dtype = np.uint8

    def reset(self, episode):
        self.age, self.odd = 0, episode % 2
        return np.zeros((20, 20, 3), self.dtype)

    def step(self, action):
        self.age += 1
        self.terminated = np.bool_(self.odd and self.age == 2)
        return np.full((20, 20, 3), self.age, self.dtype), np.float32(0.5)


@pytest.fixture
def args():
    return replace(mssa_sac.parse_args(MSSA)[0], env="fuse", action_repeat=1, total_timesteps=15, seed=np.int64(3))


def test_an_own_environment_in_numpy_with_terminals(tmp_path, args):
    mssa_sac.train(args, Fuse(), tmp_path, {"torch": torch.__version__})
    assert mssa_sac.load_checkpoint(tmp_path)["curve"] == [(3, 1.5), (5, 1), (8, 1.5), (10, 1), (13, 1.5), (15, 1)]
    columns = zip(*(torch.load(path) for path in sorted(tmp_path.glob("resume/replay-*"))), strict=True)
    rows = mssa_sac.Row(*map(torch.cat, columns))
    assert rows.age[:8].tolist() == rows.frame[:8, 0, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2, 0]
    assert rows.terminal[:8].tolist() == [False] * 6 + [True, False]
    with pytest.raises(SystemExit, match="--gamma 0.5 contradicts"):
        mssa_sac.train(replace(args, resume=tmp_path, gamma=0.5), Fuse(), tmp_path)


def test_float_frames_are_refused_before_training(tmp_path, args, monkeypatch):
    monkeypatch.setattr(Fuse, "dtype", np.float32)
    with pytest.raises(SystemExit, match="must be uint8"):
        mssa_sac.train(args, Fuse(), tmp_path)
    mssa_sac.check_unused(tmp_path)


def test_a_replay_of_format_1_resumes_with_its_episodes(tmp_path):
    folder = Path(shutil.copytree(TESTS / "fixtures" / "mssa_sac_v1", tmp_path / "run"))
    frames, actions, rewards = torch.load(folder / "resume" / "replay-0.pt")
    args, _ = mssa_sac.parse_args(["--resume", str(folder)])
    learner = mssa_sac.Learner(args, 1, 10, torch.device("cpu"))
    with mssa_sac.open_run(args, folder, learner, {}):
        ring = learner.replay.ring
    assert ring.age[:27].tolist() == [*range(11), *range(11), *range(5)]  # 24 steps, in episodes of 10
    assert ring.frame[:27].equal(frames) and ring.action[:27].equal(actions) and ring.reward[:27].equal(rewards)
