"""Time UNREAL beside Stable-Baselines3, on an otherwise idle machine. See docs/results-unreal.md.

python benchmarks/speed_unreal.py a2c
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from variants import VARIANTS, as_flags

import unreal_a3c as unreal

Progress = Generator[tuple[int, list[float]], None, None]  # of each update: its steps, and finished episodes' scores
GOAL, EPISODES = 2000, 20  # the mean score to reach, over so many training episodes
SECONDS = 8  # over which steps a second are counted
PPO_OPTIONS: dict[str, Any] = {"n_epochs": 4, "batch_size": 256, "learning_rate": 2.5e-4, "clip_range": 0.1}
BASELINES: dict[str, Any] = {"A2C": partial(A2C, n_steps=20), "PPO": partial(PPO, n_steps=128, **PPO_OPTIONS)}
OTHERS: list[dict[str, Any]] = [
    VARIANTS["unreal"]["a3c"],
    {"num_envs": 1},
    {"num_envs": 32},
    {"env": "ALE/Seaquest-v5"},
    {"env": "dm_control/reacher-easy"},
    {"env": "dm_control/reacher-easy", "coarse_render": False},
]


class ForBaseline(gym.Env):
    """The script's own environment, so that a baseline gets the same frames and rewards at the same cost."""

    def __init__(self, name: str, scores: list[float]) -> None:
        self.env, self.scores = unreal.make_env(name), scores
        self.observation_space = gym.spaces.Box(0, 255, (unreal.SIDE, unreal.SIDE, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(self.env.num_actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.score = 0.0
        return self.env.reset(seed), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        outcome = self.env.step(int(action))
        self.score += outcome.score
        if outcome.terminated or outcome.truncated:
            self.scores.append(self.score)
        return outcome.frame, min(max(outcome.reward, -1), 1), outcome.terminated, outcome.truncated, {}

    def close(self) -> None:
        self.env.close()


def training(agent: str, **settings: Any) -> Progress:
    """Train UNREAL with these settings, or a baseline on their environment and seed."""
    args = unreal.Args(**settings)
    torch.manual_seed(args.seed)
    if agent == "UNREAL":
        with closing(unreal.make_env(args.env)) as env:
            shared = unreal.Shared(args, unreal.Agent(args, env.num_actions))
        with closing(unreal.in_workers(unreal.learn, args, shared, stop=[])) as reports:
            yield from ((steps, [score for score, _ in episodes]) for steps, episodes, _ in reports)
        return
    scores: list[float] = []
    with closing(DummyVecEnv([lambda: ForBaseline(args.env, scores)] * 8)) as envs:
        model = BASELINES[agent]("CnnPolicy", envs, ent_coef=0.01, seed=args.seed, device="cpu")
        model.set_logger(Logger(None, []))  # or each call of `learn` would make a folder
        while True:
            model.learn(steps := 8 * model.n_steps, reset_num_timesteps=False)
            yield steps, scores.copy()
            scores.clear()


def rate(agent: str, **settings: Any) -> float:
    """Agent steps a second, environments included, after a few updates. A small replay is full by then."""
    settings = {"env": "doom/my_way_home", "total_timesteps": 10**9, "buffer_size": 100} | settings
    with closing(training(agent, **settings)) as updates:
        for _ in range(20):
            next(updates)
        began, steps = time.monotonic(), 0
        while time.monotonic() - began < SECONDS:
            steps += next(updates)[0]
        return steps / (time.monotonic() - began)


def time_to_goal(agent: str, seed: int, limit: float, **settings: Any) -> tuple[float, int, float]:
    """Seconds, steps and mean score at the goal, or else at the end of training or of the time limit."""
    began, total, latest = time.monotonic(), 0, deque([0.0], maxlen=EPISODES)
    with closing(training(agent, env="doom/health_gathering", seed=seed, **settings)) as updates:
        for steps, scores in updates:
            total += steps
            latest.extend(scores)
            if statistics.mean(latest) >= GOAL or time.monotonic() - began > limit:
                break
        return time.monotonic() - began, total, statistics.mean(latest)


def show(agent: str, settings: dict[str, Any], value: float, unit: str = "steps a second") -> None:
    print(f"{' '.join([agent, *as_flags(settings)]):<60}{value:>8,.0f} {unit}", flush=True)


def main(suite: Literal["a2c", "score", "families"], /, seed: int = 11, patience: float = 5) -> None:
    """Time UNREAL beside Stable-Baselines3.

    Args:
        suite: steps a second beside A2C; seconds to a score of 2,000; or steps a second of other tasks and families
        seed: of the runs of `score`
        patience: in `score`, the other agents stop after this many times UNREAL's seconds
    """
    args = unreal.Args()
    print(f"{args.workers} workers, {unreal.precision(args)}, torch {torch.__version__}")
    if suite == "a2c":
        baseline = rate("A2C")
        show("A2C", {}, baseline)
        for settings in ({}, {"accelerate": False}, {"num_envs": 16}):
            speed = rate("UNREAL", **settings)
            show("UNREAL", settings, speed, f"steps a second, {speed / baseline:.2f} times A2C's")
    if suite == "score":
        limit = None
        for agent, settings in [("UNREAL", {}), ("A2C", {}), ("PPO", {}), ("UNREAL", {"center_frames": False})]:
            seconds, steps, score = time_to_goal(agent, seed, limit or math.inf, **settings)
            short = ", short of the goal" * (score < GOAL)
            show(agent, settings, seconds, f"seconds to {score:,.0f} in {steps:,} steps{short}")
            limit = limit or patience * seconds
    if suite == "families":
        for settings in OTHERS:
            show("UNREAL", settings, rate("UNREAL", **settings))


if __name__ == "__main__":
    tyro.cli(main)
