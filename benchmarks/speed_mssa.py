"""Time MSSA on an otherwise idle machine. See docs/performance.md.

python benchmarks/speed_mssa.py step
"""

import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import tyro
from adapt import AdaptivePolicy
from variants import VARIANTS

import mssa_sac as mssa

DEVICE = mssa.find_device("auto")


def seconds(function: Callable[[], Any], calls: int = 1, repeats: int = 3) -> float:
    """The median time of a call."""
    return statistics.median(timeit.repeat(function, number=calls, repeat=repeats)) / calls


def show(name: str, value: float, unit: str) -> float:
    print(f"{name:<50}{value:>10,.{0 if value > 100 else 2}f} {unit}", flush=True)
    return value


def time_step(name: str, args: mssa.Args, rows: int = 1000) -> float:
    """Milliseconds to act once and update once, on random frames and with no simulator."""
    device = mssa.find_device(args.device)
    learner = mssa.Learner(args, num_actions=6, horizon=250, device=device)
    frames = torch.randint(256, (100, 3, args.render_size, args.render_size), dtype=torch.uint8)
    for row in range(rows):
        learner.replay.add(mssa.Row(frames[row % 100], 2 * torch.rand(6) - 1, reward=1.0, age=row % 251))

    def step() -> None:
        learner.act().cpu()
        mssa.finite(learner.update())

    slow = device.type == "cpu" and args.preset == "paper"
    seconds(step, calls=2 if slow else 20, repeats=1)  # past compilation and capture
    return show(name, 1e3 * seconds(step, calls=2 if slow else 40), "ms a step")


def against_plain(args: mssa.Args) -> float:
    plain = time_step("--no-accelerate", replace(args, accelerate=False))  # first: `accelerate` tunes the allocator
    return show("Speed over the plain path", plain / time_step("MSSA", args), "x")


def sizes() -> None:
    paper, quick = mssa.PRESETS.values()
    time_step("Quick preset", quick)
    time_step("Quick preset, full replay", quick, rows=quick.buffer_size)
    time_step("Quick preset, --robust", replace(quick, **mssa.ROBUST))
    time_step("Paper's size", paper)
    for variant in ("sac", "separate", "robust"):
        time_step(f"Paper's size, {variant}", replace(paper, **VARIANTS["mssa"][variant]))
    time_step("Paper's size, batch 32", replace(paper, batch_size=32))


def actions() -> None:
    """The paper claims that MSSA adds nothing to the time of an action, and that PAD does."""
    obs = torch.randint(256, (1, 9, 100, 100), dtype=torch.uint8)
    for variant in ("sac", "mssa", "robust", "pad"):
        args = mssa.Args(**VARIANTS["mssa"][variant])
        agent = (mssa.RobustAgent if args.has_student else mssa.Agent)(args, 6).to(DEVICE)
        policy = AdaptivePolicy(agent, args) if variant == "pad" else agent.act
        show(f"An action in evaluation, {variant}", 1e3 * seconds(lambda: policy(obs).cpu(), repeats=15), "ms")  # noqa: B023
    for preset, args in mssa.PRESETS.items():
        with closing(mssa.PixelEnv(args)) as env:
            env.reset(0)
            show(f"A step of the simulator, {preset}", 1e3 * seconds(partial(env.step, torch.zeros(6)), 30), "ms")


def commands() -> None:
    """Whole commands, as users type them."""
    with tempfile.TemporaryDirectory() as folder:
        for name, flags in {
            "--help": ["--help"],
            "A run of one step": ["--total-timesteps", "1", "--eval-episodes", "0", "--run-dir", folder],
            "--eval, 2 episodes a mode": ["--eval", folder, "--eval-episodes", "2"],
        }.items():
            command = partial(subprocess.run, [sys.executable, mssa.__file__, *flags], check=True, capture_output=True)
            show(name, seconds(command, repeats=1), "s")


def main(suite: Literal["step", "sizes", "actions", "commands"], /) -> None:
    """Time MSSA.

    Args:
        suite: which measurements to make
    """
    print(f"{DEVICE}, {torch.get_num_threads()} threads, bf16 {mssa.has_bf16(DEVICE)}, torch {torch.__version__}")
    {"step": lambda: against_plain(mssa.Args()), "sizes": sizes, "actions": actions, "commands": commands}[suite]()


if __name__ == "__main__":
    tyro.cli(main)
