"""Real runs of both scripts, through their command lines: finished, stopped, killed and resumed."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import av
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_mssa_data import write_clip

import mssa_sac
import unreal_a3c

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parent
MSSA = """--env cartpole-balance --preset quick --action-repeat 100 --learning-starts 12 --first-updates 5
    --buffer-size 25 --batch-size 8 --render-size 20 --crop-size 16 --conv-layers 2 --shared-layers 1 --filters 4
    --hidden-size 8 --eval-episodes 0""".split()  # episodes of 10 steps, and a replay that wraps
UNREAL = ["--num-envs", "2", "--num-steps", "5", "--hidden-size", "8", "--buffer-size", "50", "--eval-episodes", "0"]
COUNTER = [*UNREAL, "--env", "stand_ins:Counter-v0"]
FOREVER = ["--total-timesteps", "100000000", "--checkpoint-seconds", "0.01"]
BOTH = pytest.mark.parametrize(("script", "flags"), [(mssa_sac, MSSA), (unreal_a3c, COUNTER)], ids=["mssa", "unreal"])


@pytest.fixture
def start(tmp_path):
    """Start a copy of a script, alone in a folder with an awkward name, as on a machine with no display."""
    (folder := tmp_path / "mes expériences").mkdir()
    env = {k: v for k, v in os.environ.items() if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")}
    processes = []

    def start(script, *flags, **options):
        command = [sys.executable, shutil.copy(script.__file__, folder), *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        processes.append(
            subprocess.Popen(command, cwd=folder, env=env | {"PYTHONPATH": str(TESTS)}, **pipes, **options)
        )
        return processes[-1]

    start.folder = folder
    yield start
    for process in processes:
        process.kill()


def finish(process, code=0):
    output = process.communicate(timeout=180)[0]
    assert process.returncode == code, output
    return output


def run(script, *flags):
    if "--resume" in flags:  # TensorBoard orders its files by the second, which a real start-up always outlasts
        time.sleep(1 - time.time() % 1)
    script.main(list(map(str, flags)))


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def wait_for_step(folder, step):
    wait_until(lambda: (folder / "checkpoint.pt").exists() and checkpoint(folder)["step"] >= step)


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def curve(folder):
    return [(event.step, event.value) for event in events(folder).Scalars("charts/episodic_return")]


def same_weights(a, b):
    first, second = checkpoint(a)["agent"], checkpoint(b)["agent"]
    return all(first[name].equal(second[name]) for name in first)


def test_mssa_trains_and_evaluates_alone_in_a_folder(start, tmp_path):
    write_clip(tmp_path / "clip.mp4", [(255, 0, 0)] * 3)
    flags = "--total_timesteps 30 --env-id Cartpole_Balance --eval-episodes 2 --capture-video --exp-name a/<b>|c"
    output = finish(start(mssa_sac, *MSSA, *flags.split(), "--video-dir", tmp_path))
    assert [line.split(":")[0] for line in output.splitlines()[:3]] == ["device", "precision", "renderer"]
    assert "Traceback" not in output and "\x1b" not in output and "color_hard" in output
    [folder] = start.folder.glob("runs/cartpole-balance__a_<b>|c__1__*")
    first, modes = results(folder), ["train", "color_easy", "color_hard", "video"]
    assert (first["step"], first["sim_steps"], list(first["eval"])) == (30, 3000, modes)
    assert checkpoint(folder)["updates"] == 5 + 18
    assert {"charts/SPS", "losses/critic_loss", "losses/curl_loss"} < set(events(folder).Tags()["scalars"])
    table = events(folder).Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    assert b"|exp_name|a/&#60;b&#62;&#124;c|" in table
    for mode in modes:
        assert len(list(av.open(folder / "videos" / f"{mode}.mp4").decode(video=0))) == 11

    shutil.rmtree(folder / "resume")
    run(mssa_sac, "--eval", folder, "--eval-episodes", 1)
    assert results(folder)["eval"]["train"]["returns"] == first["eval"]["train"]["returns"][:1]
    assert results(folder)["eval"]["video"] == first["eval"]["video"]


def test_a_paper_size_run_on_a_cpu_names_its_hours_and_the_preset(tmp_path, capsys):
    flags = "--env walker-walk --lambda-rot 1e-3 --device cpu --eval-episodes 0 --batch-size 4 --first-updates 2"
    run(mssa_sac, *flags.split(), "--learning-starts", 3, "--total-timesteps", 5, "--run-dir", tmp_path)
    assert "hours to go. `--preset quick`" in capsys.readouterr().out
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
    [(signal.SIGKILL, -9, []), (signal.SIGTERM, 143, []), (signal.SIGINT, 130, ["--first-updates", 600])],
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


@BOTH
def test_a_full_disk_keeps_the_checkpoint_and_resuming_doubles_no_point(start, tmp_path, script, flags):
    run(script, *flags, "--total-timesteps", 20, "--run-dir", folder := tmp_path / "run")
    before = (folder / "checkpoint.pt").read_bytes()

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, len(before) // 2))

    output = finish(start(script, "--resume", folder, "--total-timesteps", 90, preexec_fn=fill_disk), code=1)
    assert "cannot write" in output and "Traceback" not in output
    assert (folder / "checkpoint.pt").read_bytes() == before
    run(script, "--resume", folder, "--total-timesteps", 90)
    steps = [step for step, _ in curve(folder)]
    assert steps == sorted(set(steps)) == [step for step, _ in results(folder)["curve"]]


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


@BOTH
def test_one_writer_for_a_run_folder(start, tmp_path, script, flags):
    process = start(script, *flags, "--run-dir", folder := tmp_path / "run", *FOREVER)
    wait_for_step(folder, 1)
    with pytest.raises(SystemExit, match="in use by another process"):
        run(script, "--resume", folder)
    process.terminate()
    finish(process, 143)
    with pytest.raises(SystemExit, match="already holds a run"):
        run(script, *flags, "--run-dir", folder)


@pytest.mark.parametrize(
    ("env", "control"),
    [("doom/basic", "pixel"), ("ALE/Breakout-v5", "feature"), ("dm_control/cartpole-balance", "reconstruction"),
     ("dmlab/lt_chasm", "change")],
)  # fmt: skip
def test_unreal_runs_in_each_family(start, env, control):
    flags = ["--env", env, "--control", control, "--total-timesteps", 60, "--eval-episodes", 1, "--capture-video"]
    output = finish(start(unreal_a3c, *UNREAL, *flags, "--workers", 1))
    assert "Traceback" not in output
    assert {path.name for path in start.folder.iterdir()} == {"unreal_a3c.py", "runs"}
    [folder] = start.folder.glob(f"runs/{env.replace('/', '_')}__unreal_a3c__1__*")
    assert results(folder)["sim_steps"] == 4 * results(folder)["step"] >= 240
    assert len(results(folder)["eval"]["train"]["returns"]) == 1
    assert next(av.open(folder / "videos" / "train.mp4").decode(video=0)).width == 336
    assert "losses/control_loss" in events(folder).Tags()["scalars"]


def test_unreal_with_one_worker_repeats_itself(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        flags = ["--workers", 1, "--total-timesteps", 300, "--seed", seed, "--eval-episodes", 3 * (seed == 1)]
        run(unreal_a3c, *UNREAL, *flags, "--run-dir", tmp_path / name)
    assert same_weights(tmp_path / "a", tmp_path / "b") and not same_weights(tmp_path / "a", tmp_path / "c")
    run(unreal_a3c, "--eval", tmp_path / "b", "--workers", 2)
    assert results(tmp_path / "a")["eval"] == results(tmp_path / "b")["eval"]


def learn_alone(rank, args, shared):
    """Wait for this worker's turn, make one update, and say how far the shared weights moved."""
    wait_until(lambda: shared.updates == rank)
    wait_until(lambda: rank == 0 or shared.steps[0])
    before = shared.weights.clone()
    next(unreal_a3c.learn(rank, args, shared))
    yield rank, (shared.weights - before).abs().max().item()


def test_two_workers_both_change_the_shared_weights():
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
    wait_for_step(folder, 1500)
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


@pytest.mark.parametrize("script", [mssa_sac, unreal_a3c], ids=["mssa", "unreal"])
def test_checkpoints_of_format_1_open(tmp_path, script):
    folder = Path(shutil.copytree(TESTS / "fixtures" / f"{script.__name__}_v1", tmp_path / "run"))
    before = results(folder)
    run(script, "--eval", folder, "--eval-episodes", 1)
    assert results(folder)["eval"]["train"]["mean"] == pytest.approx(before["eval"]["train"]["mean"], rel=0.05)
    assert {**results(folder), "eval": None} == {**before, "eval": None}
    run(script, "--resume", folder, "--total-timesteps", before["step"] + 10, "--eval-episodes", 0)
    assert results(folder)["step"] >= before["step"] + 10 and results(folder)["eval"] == {}


def test_installed_commands_run_outside_the_checkout(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("mssa_sac.py", "unreal_a3c.py", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(TESTS.parent / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site := tmp_path / "site", source], check=True, capture_output=True)
    for command, flags in (("mssa-sac", MSSA), ("unreal-a3c", UNREAL)):
        job = [site / "bin" / command, *flags, "--total-timesteps", "20", "--run-dir", command]
        subprocess.run(job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True, timeout=180)
        assert results(tmp_path / command)["step"] >= 20
