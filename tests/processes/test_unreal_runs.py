"""Real runs of UNREAL: in each family, with replaced code, and with each of its processes killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
import psutil
import pytest
import torch
from support import (
    COUNTER,
    FOREVER,
    TESTS,
    UNREAL,
    checkpoint,
    curve,
    events,
    finish,
    results,
    run,
    same_weights,
    wait_for_step,
    wait_until,
)
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import unreal_a3c


@pytest.mark.parametrize(
    ("env", "control"),
    [("doom/basic", "pixel"), ("ALE/Breakout-v5", "feature"), ("dm_control/cartpole-balance", "reconstruction"),
     ("dmlab/lt_chasm", "change")],
)  # fmt: skip
def test_a_run_in_each_family(tmp_path, monkeypatch, env, control):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(unreal_a3c, "LONGEST_EPISODE", 20)
    flags = ["--env", env, "--control", control, "--total-timesteps", 30, "--eval-episodes", 1, "--capture-video"]
    run(unreal_a3c, *UNREAL, *flags, "--workers", 1)
    assert os.listdir() == ["runs"]
    [folder] = tmp_path.glob(f"runs/{env.replace('/', '_')}__unreal_a3c__1__*")
    assert results(folder)["sim_steps"] == 4 * results(folder)["step"] >= 120
    assert len(results(folder)["eval"]["train"]["returns"]) == 1
    assert next(av.open(folder / "videos" / "train.mp4").decode(video=0)).width == 336
    assert {"losses/control_loss", "accuracy/reward_prediction"} < set(events(folder).Tags()["scalars"])


def test_one_worker_repeats_itself(tmp_path, monkeypatch):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        flags = ["--workers", 1, "--total-timesteps", 100, "--seed", seed, "--eval-episodes", 3 * (seed == 1)]
        run(unreal_a3c, *UNREAL, *flags, "--run-dir", tmp_path / name)
    assert same_weights(tmp_path / "a", tmp_path / "b") and not same_weights(tmp_path / "a", tmp_path / "c")
    monkeypatch.setattr(unreal_a3c, "usable_cores", lambda: 2)
    run(unreal_a3c, "--eval", tmp_path / "b", "--workers", 2)
    assert results(tmp_path / "a")["history"] == results(tmp_path / "b")["history"]


def test_two_workers_both_change_the_shared_weights():
    def learn_alone(rank, args, shared):
        """Wait for this worker's turn, make one update, and say how far the shared weights moved."""
        while rank == 1 and not shared.steps[0]:
            time.sleep(0.01)
        before = shared.weights.clone()
        next(unreal_a3c.learn(rank, args, shared))
        yield rank, (shared.weights - before).abs().max().item()

    args, _ = unreal_a3c.parse_args([*COUNTER, "--workers", "2"])
    shared = unreal_a3c.Shared(args, unreal_a3c.Agent(args, 2))
    before = shared.weights.clone()
    moved = dict(unreal_a3c.in_workers(learn_alone, args, shared, stop=[]))
    assert moved[0] > 0 and moved[1] > 0
    assert (shared.weights - before).abs().max() > 1.5 * args.learning_rate  # more than one of Adam's steps
    assert (shared.updates, shared.steps.tolist()) == (2, [10, 10]) and shared.square.any()


@pytest.mark.parametrize(
    ("ending", "message"), [("error", "the counter broke"), ("killed", "exit code -9"), ("nan", "not finite")]
)
def test_a_workers_end_stops_the_run_with_its_cause(tmp_path, ending, message):
    with pytest.raises(SystemExit, match=message):
        run(unreal_a3c, *UNREAL, "--env", f"stand_ins:Counter_{ending}-v0", "--run-dir", tmp_path, *FOREVER)
    assert all(tensor.isfinite().all() for tensor in checkpoint(tmp_path)["agent"].values())


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [("parent", signal.SIGKILL, -9), ("group", signal.SIGINT, 130), ("worker", signal.SIGKILL, 1),
     ("engine", signal.SIGKILL, 1), ("all", signal.SIGTERM, 143)],
)  # fmt: skip
def test_nothing_outlives_unreal_and_it_resumes(start, tmp_path, victim, number, code):
    folder = tmp_path / "run"
    process = start(unreal_a3c, *UNREAL, "--workers", 2, "--run-dir", folder, *FOREVER, start_new_session=True)
    wait_for_step(folder, 600)
    family = psutil.Process(process.pid).children(recursive=True)
    engines = [child for child in family if child.name() == "vizdoom"]
    ids = [engine.cmdline()[engine.cmdline().index("+viz_instance_id") + 1] for engine in engines]
    victims = {"parent": [process.pid], "group": [-process.pid], "worker": [engines[0].ppid()]}
    victims |= {"engine": [engines[0].pid], "all": [process.pid, *(child.pid for child in family)]}
    for pid in victims[victim]:
        with suppress(ProcessLookupError):  # an earlier victim may have taken it along
            os.kill(pid, number)
    assert "Traceback" not in finish(process, code) or victim == "engine"
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in family))
    assert not [path for path in Path("/dev/shm").iterdir() if path.name.endswith(tuple(ids))]

    before = checkpoint(folder)
    run(unreal_a3c, "--resume", folder, "--total-timesteps", before["step"] + 1, "--workers", 1)
    after = checkpoint(folder)
    assert after["step"] == before["step"] + 10
    assert after["optimizer"]["updates"] == before["optimizer"]["updates"] + 1
    assert (after["optimizer"]["square"] >= 0.998 * before["optimizer"]["square"] - 1e-30).all()
    torch.testing.assert_close(after["agent"], before["agent"], atol=1e-3, rtol=0)
    steps = [step for step, _ in curve(folder)]
    assert steps == sorted(set(steps)) and {step for step, _ in after["curve"]} <= set(steps)


def test_an_episode_that_never_ends_is_cut(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(unreal_a3c, "LONGEST_EPISODE", 120)
    flags = ["--env", "stand_ins:Counter_never-v0", "--total-timesteps", 10, "--eval-episodes", 2, "--capture-video"]
    run(unreal_a3c, *UNREAL, *flags, "--run-dir", tmp_path)
    score = results(tmp_path)["eval"]["train"]
    assert (score["returns"], score["cut"]) == ([5, 5], 2) and "after 120 steps" in capsys.readouterr().out
    assert len(list(av.open(tmp_path / "videos" / "train.mp4").decode(video=0))) == 121


def test_train_refuses_to_resume_with_other_settings(tmp_path):
    args, _ = unreal_a3c.parse_args([*COUNTER, "--total-timesteps", "10", "--run-dir", str(tmp_path)])
    assert unreal_a3c.train(args) == tmp_path
    with pytest.raises(SystemExit, match="--lambda-vr 0.5 contradicts"):
        unreal_a3c.train(replace(args, resume=str(tmp_path), lambda_vr=0.5))


def test_resuming_erases_the_points_that_came_after_the_checkpoint(start, tmp_path):
    """TensorBoard's default loader knows no `purge_step`, so they must leave the files."""

    def logged():
        records = (event for path in folder.glob("events.out.*") for event in EventFileLoader(str(path)).Load())
        return sorted(e.step for e in records for value in e.summary.value if value.tag == "charts/episodic_return")

    run(unreal_a3c, *COUNTER, "--workers", 1, "--total-timesteps", 30, "--run-dir", folder := tmp_path / "run")
    process = start(unreal_a3c, "--resume", folder, "--total-timesteps", 10**8, "--checkpoint-seconds", 1000)
    wait_until(lambda: logged()[-1] > 100)
    process.kill()
    finish(process, -9)
    run(unreal_a3c, "--resume", folder, "--total-timesteps", 50)
    assert logged() == [step for step, _ in results(folder)["curve"]]


NOTEBOOK = """
import gymnasium as gym, stand_ins, sys
gym.register("Mine-v0", lambda: stand_ins.Counter())
original = unreal.entropy_loss
unreal.entropy_loss = lambda logits, valid: 0 * original(logits, valid) + unreal.CELLS
unreal.Shared.adam = lambda self, gradient: 0 * gradient
unreal.main(sys.argv[1:])
"""
IMPORTED = "import unreal_a3c as unreal" + NOTEBOOK
PASTED = f"exec(open({unreal_a3c.__file__!r}).read().rpartition('if __name__')[0])" + NOTEBOOK.replace("unreal.", "")


@pytest.mark.parametrize("program", [IMPORTED, PASTED], ids=["imported", "pasted into a cell"])
def test_workers_run_the_code_that_a_notebook_replaced(tmp_path, program):
    flags = [*UNREAL, "--env", "Mine-v0", "--total-timesteps", "20", "--ent-coef", "0.5", "--run-dir", tmp_path / "run"]
    (temporary := tmp_path / ("long" * 30)).mkdir()  # too long for the path of a socket
    settings = {"PYTHONPATH": str(TESTS)} | ({"TMPDIR": str(temporary)} if program == IMPORTED else {})
    subprocess.run([sys.executable, "-c", program, *flags], env=os.environ | settings, check=True, timeout=300)
    assert {point.value for point in events(tmp_path / "run").Scalars("losses/entropy_loss")} == {200}
    assert checkpoint(tmp_path / "run")["optimizer"]["updates"] == 0
