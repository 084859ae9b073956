"""What several test files need: flags for tiny runs, and ways to look into a run folder."""

import json
import time
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mssa_sac

TESTS = Path(__file__).parent
MSSA = """--env cartpole-balance --preset quick --action-repeat 100 --learning-starts 12 --first-updates 5
    --buffer-size 25 --batch-size 8 --render-size 20 --crop-size 16 --conv-layers 2 --shared-layers 2 --filters 4
    --hidden-size 8 --eval-episodes 0""".split()  # episodes of 10 steps, and a replay that wraps
UNREAL = ["--num-envs", "2", "--num-steps", "5", "--hidden-size", "8", "--buffer-size", "50", "--eval-episodes", "0"]
COUNTER = [*UNREAL, "--env", "stand_ins:Counter-v0"]
FOREVER = ["--total-timesteps", "100000000", "--checkpoint-seconds", "0.01"]


def run(script, *flags):
    if "--resume" in flags:  # TensorBoard orders its files by the second, which a real start-up always outlasts
        time.sleep(1 - time.time() % 1)
    script.main(list(map(str, flags)))


def finish(process, code=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == code, output
    return output


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 300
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


def write_clip(path, colors, width=64, height=36, codec="mpeg4"):
    """A clip with one flat colour a frame."""
    with av.open(path, "w") as clip:
        stream = clip.add_stream(codec, rate=25, width=width, height=height)
        for color in colors:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((height, width, 3), color, np.uint8))))
        clip.mux(stream.encode())


TINY = mssa_sac.Args(
    render_size=20, crop_size=16, conv_layers=3, shared_layers=2, filters=8, hidden_size=32, batch_size=16,
    buffer_size=64, conv_init="orthogonal", pixel_mean=0.5, accelerate=False,
)  # fmt: skip


def make_learner(device="cpu", frozen=False, **flags):
    """A tiny MSSA learner with 39 random transitions. A frozen one takes steps of size 0."""
    learner = mssa_sac.Learner(args := replace(TINY, **flags), 2, 250, torch.device(device))
    for age in range(40):
        frame = torch.randint(256, (3, args.render_size, args.render_size), dtype=torch.uint8)
        learner.replay.add(mssa_sac.Row(frame, 2 * torch.rand(2) - 1, torch.rand(()).item(), age=age))
    for group in (group for adam in learner.adams.values() for group in adam.param_groups if frozen):
        group["lr"] = 0.0
    return learner


def part(name):
    """The part of MSSA's agent that a weight belongs to."""
    return ".".join(name.split(".")[: 2 if name.startswith("encoder") else 1])
