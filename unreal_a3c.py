# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "ale-py>=0.11", "av>=19", "cloudpickle>=3", "dm_control>=1.0.31", "filelock>=3.16",
#     "gymnasium[classic-control,mujoco]>=1.1", "mujoco>=3.3.3", "numpy>=1.26", "opencv-python-headless>=4.10",
#     "psutil>=6", "pydantic>=2.12", "tensorboard>=2.16", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0", "vizdoom>=1.3.3",
# ]
# [tool.uv]  # dm_control's suite never imports labmaze, which has no wheel past Python 3.12
# override-dependencies = ["labmaze; python_version < '3.13'"]
# ///
"""UNREAL: an LSTM A3C agent with pixel control, reward prediction and value replay.

Jaderberg et al., "Reinforcement Learning with Unsupervised Auxiliary Tasks". Each worker acts with
the base policy, replays its own experience for the auxiliary tasks, and descends on shared weights:

    L_UNREAL = L_A3C + λ_VR L_VR + λ_PC Σ_c L_Q^(c) + λ_RP L_RP

Read down to the line that says where the paper ends. After it come simulators, acceleration and plumbing.
Shapes: T steps of an unroll, B sequences, A actions, H x W pixels. T steps have T+1 frames.

    python unreal_a3c.py --env doom/health_gathering
    python unreal_a3c.py --env ALE/Pong-v5 --lambda-pc 0 --lambda-rp 0 --lambda-vr 0    # plain A3C
    python unreal_a3c.py --eval runs/RUN --capture-video
"""

import copy
import ctypes.util
import difflib
import hashlib
import io
import itertools
import json
import marshal
import math
import multiprocessing.connection
import os
import platform
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import asdict, field, replace
from functools import partial
from importlib import import_module, metadata, util
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import ale_py
import av
import cloudpickle
import cv2
import filelock
import gymnasium as gym
import numpy as np
import psutil
import pydantic
import torch
import tyro
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=1024)]


@pydantic.dataclasses.dataclass(config={"allow_inf_nan": False, "extra": "forbid"})
class Args:
    """Train UNREAL from pixels, then evaluate it."""

    # doom/SCENARIO, the path of a ViZDoom .cfg, ALE/GAME-v5, dm_control/DOMAIN-TASK, dmlab/LEVEL, or a Gymnasium id
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "doom/health_gathering"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # with one worker, the same seed and flags give the same weights
    total_timesteps: PositiveInt = 200_000  # agent steps over all workers
    workers: Count = field(default_factory=lambda: min(usable_cores(), 8))  # processes; one a core, up to 8
    num_envs: Count = 4  # environments that a worker steps as a batch; beyond 2 workers, they share out 8

    lambda_pc: NonNegativeFloat = 0.05  # λ_PC, for pixel control or its alternative; 0.001 on Atari; 0 switches it off
    lambda_rp: NonNegativeFloat = 1.0  # λ_RP, for reward prediction; 0 switches the task off
    lambda_vr: NonNegativeFloat = 1.0  # λ_VR, for value replay; 0 switches the task off
    control: Literal["pixel", "feature", "change", "reconstruction"] = "pixel"  # pixel control, or an alternative
    control_gamma: Fraction = 0.9  # the discount of pixel and feature control
    target_frequency: PositiveInt = 100_000  # agent steps between copies of feature control's target network
    buffer_size: PositiveInt = 2000  # frames of each environment in the replay

    num_steps: Count = 20  # T: steps of an unroll, and so the longest n-step return
    gamma: Fraction = 0.99  # the discount γ
    ent_coef: NonNegativeFloat = 0.005  # weight of the policy's entropy in L_A3C
    vf_coef: NonNegativeFloat = 0.5  # weight of ½(R - V)² in L_A3C; L_VR does not take it
    optimizer: Literal["adam", "rmsprop"] = "adam"  # the workers share its statistics; rmsprop is TensorFlow's
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 5e-4  # falls linearly to 0; less beyond 2 workers
    max_grad_norm: PositiveFloat = 40.0  # gradients are clipped to this norm
    hidden_size: Annotated[int, Field(ge=2, le=8192)] = 256  # units of the fully connected layer and of the LSTM
    center_frames: bool = True  # the CNN sees (pixel - 64) / 64, and not pixel / 255; off on Atari
    coarse_render: bool = False  # fewer polygons and a smaller shadow map; on for dm_control, which alone has them

    eval_episodes: NonNegativeInt = 20  # episodes of the closing evaluation; 0 skips it
    capture_video: bool = False  # save the first evaluation episode in the run folder
    eval: str | None = None  # evaluate the agent in this run folder, without training
    resume: str | None = None  # go on with the run in this folder, with its saved settings; the replay fills anew
    run_dir: str | None = None  # where to write the run; by default runs/{env}__{exp_name}__{seed}__{time}
    exp_name: str = "unreal_a3c"  # the experiment's name
    checkpoint_seconds: PositiveFloat = 60  # time between checkpoints
    track: bool = False  # mirror TensorBoard to Weights & Biases
    device: str = "auto"  # auto or cpu: A3C's workers share their weights in the host's memory
    accelerate: bool = True  # faster layers, in bf16 where the CPU has it; switch off to debug in plain fp32

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def with_defaults(cls, given: Any, validate: Any) -> "Args":
        return settle(given, validate)

    @property
    def replay_size(self) -> int:
        """Plain A3C has no use for a replay, and keeps the smallest."""
        return self.buffer_size if self.lambda_pc or self.lambda_rp or self.lambda_vr else self.num_steps + 1


def defaults(env: str, workers: int) -> dict[str, Any]:
    """A gradient is about as many updates stale as there are workers, so more workers take smaller steps."""
    crowd = max(workers / 2, 1)
    steps = {"num_envs": max(int(Args.num_envs / crowd), 1), "learning_rate": round(Args.learning_rate / crowd**0.5, 6)}
    family, _ = family_of(env)
    atari = {"lambda_pc": 0.001, "center_frames": False} if family == "atari" else {}
    return steps | atari | {"coarse_render": family == "dm_control"}


SIDE, REPEAT, CELLS = 84, 4, 20 * 20  # pixels of a frame; simulator steps of an action; cells of pixel control
LONGEST_EPISODE = 27_000  # steps at which evaluation cuts an episode, as is usual on Atari


# ------------------------------------------------ Environment, replay ------------------------------------------------


class Outcome(NamedTuple):
    frame: np.ndarray  # [84, 84, 3], uint8
    score: float = 0.0  # the environment's own reward, which we report
    reward: float = 0.0  # the reward that we train on, once clipped to [-1, 1]
    terminated: bool = False
    truncated: bool = False  # by a time limit, which is not a terminal


Env = Any  # has a `name`, `num_actions`, `repeat`, `reset(seed) -> frame`, `step(action) -> Outcome` and `close()`


class Steps(NamedTuple):
    """Frames, each with what led to it. An episode's last frame has a row too, and the next episode's first follows.

    age        0   1   2   0   1     An episode of two steps, then another.
    terminal   .   .   x   .   .     After a time limit there would be no x.
    valid        x   x   .   x       No action leads from a last frame to the next first one.
    """

    frame: Tensor  # [T+1, B, H, W, 3], uint8
    action: Tensor  # [T+1, B], the action before the frame
    reward: Tensor  # [T+1, B], what that action earned
    terminal: Tensor  # [T+1, B], the episode ended here, and not by a time limit
    age: Tensor  # [T+1, B], steps since the episode began; at 0 no action or reward came before
    state: Tensor  # [T+1, B, 2, hidden], the LSTM's h and c before it saw the frame

    def at(self, index: Any) -> "Steps":
        return Steps(*(part[index] for part in self))

    def transitions(self, gamma: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of the step that leaves frame t: its action, reward and discount, and whether it is valid. Each [T, B]."""
        return self.action[1:], self.reward[1:], gamma * ~self.terminal[1:], self.age[1:] > 0


class Replay:
    """The last `size` rows of each of a worker's environments, in a ring."""

    def __init__(self, size: int, num_envs: int) -> None:
        self.size, self.num_envs, self.rows = size, num_envs, 0

    def add(self, steps: Steps) -> None:
        if self.rows == 0:
            self.ring = Steps(*(part.new_empty(self.size, *part.shape[1:]) for part in steps))
        for t in range(len(steps.age)):
            for column, part in zip(self.ring, steps, strict=True):
                column[self.rows % self.size] = part[t]
            self.rows += 1

    def gather(self, start: Tensor, env: Tensor, length: int) -> Steps:
        """`length` rows from each `start` [B] of each `env` [B]."""
        cells = (start + torch.arange(length)[:, None]) % self.size * self.num_envs + env  # [length, B]
        parts = (part.flatten(0, 1).index_select(0, cells.flatten()) for part in self.ring)
        return Steps(*(part.unflatten(0, cells.shape) for part in parts))

    def sequences(self, length: int, *, newest: bool = False, drawn: bool = True) -> Steps:
        """Of each environment: its newest sequence, one drawn without skew, both or neither. [length, 0 to 2B]"""
        env, first, last = torch.arange(self.num_envs), max(0, self.rows - self.size), self.rows - length
        starts = torch.stack([torch.full_like(env, last), torch.randint_like(env, first, last + 1)])[[newest, drawn]]
        return self.gather(starts.flatten(), env.repeat(len(starts)), length)

    def sample_skewed(self) -> tuple[Tensor, Tensor] | None:
        """Three frames of one episode [3, B, H, W, 3] and the reward that follows the last [B], not 0 half the time."""
        ends = torch.arange(max(0, self.rows - self.size), self.rows)[3:]  # the last row of each window of four
        age, reward = self.ring.age[ends % self.size], self.ring.reward[ends % self.size]  # [windows, B]
        rewarding, quiet = (age >= 3) & (reward != 0), (age >= 3) & (reward == 0)
        chance = 0.5 * rewarding / rewarding.sum().clamp(min=1) + 0.5 * quiet / quiet.sum().clamp(min=1)
        if not chance.any():
            return None
        picks = chance.flatten().multinomial(self.num_envs, replacement=True)
        window = self.gather(ends[picks // self.num_envs] - 3, picks % self.num_envs, length=4)
        return window.frame[:3], window.reward[3]


# ------------------------------------------------- Networks, acting --------------------------------------------------


class Trunk(nn.Sequential):
    """Wide layers, which `accelerate` may hold in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(next(self.parameters()).dtype))


class CNN(nn.Module):
    """uint8 frames [..., 84, 84, 3] -> features [..., 32, 9, 9]."""

    def __init__(self, centered: bool) -> None:
        super().__init__()
        self.zero, self.unit = (64, 64) if centered else (0, 255)
        self.convs = Trunk(nn.Conv2d(3, 16, 8, stride=4), nn.ReLU(True), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(True))

    def forward(self, frames: Tensor) -> Tensor:
        pixels = frames.flatten(0, -4).permute(0, 3, 1, 2).to(next(self.parameters()).dtype)
        return self.convs(pixels.sub_(self.zero).div_(self.unit)).unflatten(0, frames.shape[:-3])


class Agent(nn.Module):
    """The A3C agent, and a head for each auxiliary task that is switched on.

    cnn ─┬─ linear ─ lstm ─┬─ policy          L_A3C
         │                 ├─ value           L_A3C, L_VR
         │                 └─ control_head    L_Q
         └─ reward_head                       L_RP
    """

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        hidden, features = args.hidden_size, 32 * 9 * 9
        self.args, self.num_actions = args, num_actions
        self.cnn = CNN(args.center_frames)
        self.linear = Trunk(nn.Linear(features, hidden), nn.ReLU())
        self.lstm = nn.LSTM(hidden + num_actions + 1, hidden)
        self.policy, self.value = nn.Linear(hidden, num_actions), nn.Linear(hidden, 1)
        if args.lambda_rp:
            self.reward_head = Trunk(nn.Linear(3 * features, hidden // 2), nn.ReLU(), nn.Linear(hidden // 2, 3))
        if args.lambda_pc:
            decoder: list[nn.Module]
            if args.control in ("pixel", "change"):  # V and the advantages of each of 20x20 cells
                decoder = [nn.ConvTranspose2d(32, 1 + num_actions, 4, stride=2)]
            elif args.control == "feature":  # the same, of each of the CNN's 32x9x9 units
                decoder = [nn.Conv2d(32, (1 + num_actions) * 32, 1), nn.Unflatten(1, (1 + num_actions, 32))]
            else:  # reconstruction: the CNN, mirrored
                decoder = [nn.ConvTranspose2d(32, 16, 4, stride=2), nn.ReLU(), nn.ConvTranspose2d(16, 3, 8, stride=4)]
            self.control_head = Trunk(nn.Linear(hidden, features), nn.ReLU(), nn.Unflatten(1, (32, 9, 9)), *decoder)

    def forward(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The LSTM's outputs [T+1, B, hidden], from the first row's state, and its state after the last row."""
        ongoing = (steps.age > 0)[..., None]  # an episode begins with no memory and no last action
        features = self.linear(self.cnn(steps.frame).flatten(2)).float()  # [T+1, B, hidden]
        last_action = F.one_hot(steps.action, self.num_actions) * ongoing
        inputs = torch.cat([features, last_action, steps.reward[..., None]], dim=2)  # [T+1, B, hidden + A + 1]

        state, outputs = steps.state[0].transpose(0, 1), []  # h and c, [2, B, hidden]
        resets = [t for t, ages in enumerate(steps.age.tolist()) if t > 0 and 0 in ages]
        for start, end in itertools.pairwise([0, *resets, None]):  # one call for each stretch between resets
            output, (h, c) = self.lstm(inputs[start:end], (state * ongoing[start]).contiguous().split(1))
            state = torch.cat([h, c])
            outputs.append(output)
        return torch.cat(outputs), state.transpose(0, 1)

    def outputs(self, *batches: Steps) -> tuple[Tensor, ...]:
        """The LSTM's outputs for each of several batches, which share one pass."""
        together = Steps(*(torch.cat(parts, dim=1) for parts in zip(*batches, strict=True)))
        return self(together)[0].split([batch.age.shape[1] for batch in batches], dim=1)

    @torch.inference_mode()
    def act(self, now: Steps) -> tuple[Tensor, Tensor]:
        """Sample the base policy on one row, [1, B]. Returns the actions [B] and the LSTM's next state."""
        outputs, state = self(now)
        logits = self.policy(outputs[0])
        check(logits.isfinite().all(), "the agent diverged: its policy is not finite")
        return logits.softmax(1).multinomial(1)[:, 0], state

    def decode(self, outputs: Tensor) -> Tensor:
        """The LSTM's outputs -> for pixel control, V and the advantages of each cell, [T+1, B, 1 + A, 20, 20]."""
        return self.control_head(outputs.flatten(0, 1)).float().unflatten(0, outputs.shape[:2])

    def predict_reward(self, frames: Tensor) -> Tensor:
        """[3, B, H, W, 3] -> logits [B, 3], through the CNN alone."""
        return self.reward_head(self.cnn(frames).transpose(0, 1).flatten(1)).float()


class Actor:
    """Environments that step together. `now` is their newest row, and `episodes` gathers their finished ones.

    `seed` seeds the environments, and torch, which samples the actions.
    """

    def __init__(self, envs: list[Env], hidden_size: int, seed: list[int]) -> None:
        policy_seed, *env_seeds = np.random.default_rng(seed).integers(2**31, size=1 + len(envs)).tolist()
        torch.manual_seed(policy_seed)
        self.envs, self.totals, self.ages = envs, [0.0] * len(envs), [0] * len(envs)
        self.episodes: list[tuple[float, int]] = []  # score and length
        self.outcomes = [Outcome(env.reset(seed)) for env, seed in zip(envs, env_seeds, strict=True)]
        self.observe(torch.zeros(len(envs), dtype=torch.long), torch.zeros(len(envs), 2, hidden_size))

    def unroll(self, agent: Agent, num_steps: int) -> Steps:
        """The rollout: where the environments stand, and T steps on from there. [T+1, B]"""
        rows = [self.now, *(self.step(agent) for _ in range(num_steps))]
        return Steps(*map(torch.cat, zip(*rows, strict=True)))

    def step(self, agent: Agent) -> Steps:
        actions, state = agent.act(self.now)
        for i, (env, action) in enumerate(zip(self.envs, actions.tolist(), strict=True)):
            if self.outcomes[i].terminated or self.outcomes[i].truncated:  # the action goes unused
                self.outcomes[i], self.totals[i], self.ages[i] = Outcome(env.reset()), 0.0, 0
                continue
            self.outcomes[i] = outcome = env.step(action)
            self.totals[i] += float(outcome.score)
            self.ages[i] += 1
            if outcome.terminated or outcome.truncated:
                self.episodes.append((self.totals[i], self.ages[i]))
        return self.observe(actions, state)

    def observe(self, actions: Tensor, state: Tensor) -> Steps:
        frames, _, rewards, terminals, _ = zip(*self.outcomes, strict=True)
        self.now = Steps(
            frame=torch.from_numpy(np.stack(frames)),
            action=actions,
            reward=torch.tensor(rewards, dtype=torch.float32).clamp(-1, 1),
            terminal=torch.tensor(terminals),
            age=torch.tensor(self.ages),
            state=state,
        ).at(np.newaxis)
        return self.now


# ------------------------------------------------------ Losses -------------------------------------------------------
# As in the paper's single-environment workers, a sequence's loss is summed over time; we average over sequences.
# `valid` [T, B] masks the steps between episodes: see `Steps`.


@torch.no_grad()
def n_step_returns(rewards: Tensor, discounts: Tensor, values: Tensor, valid: Tensor) -> Tensor:
    """R_t = Σ_i γ^i r_{t+i} + γ^k V(s_{t+k}), as far as the sequence or the episode goes.

    rewards [T, B, ...]; discounts [T, B, ...], 0 into a terminal; values [T+1, B, ...]. Returns [T, B, ...].
    At an episode's last frame R = V, which is how a time limit bootstraps.
    """
    returns = values.clone()
    for t in reversed(range(len(rewards))):
        returns[t] = torch.where(valid[t], rewards[t] + discounts[t] * returns[t + 1], values[t])
    return returns[:-1]


def squared_error(predicted: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """½ Σ (target - predicted)², over time and any further axes: A3C's value loss, L_VR and L_Q. [T, B, ...]"""
    return 0.5 * ((target.detach() - predicted).square() * valid).sum() / predicted.shape[1]


def policy_loss(logits: Tensor, actions: Tensor, advantages: Tensor, valid: Tensor) -> Tensor:
    """-Σ log π(a_t | s_t) (R_t - V(s_t)). logits [T, B, A]; the others [T, B]."""
    log_probs = Categorical(logits=logits, validate_args=False).log_prob(actions)
    return -(log_probs * advantages.detach() * valid).sum(0).mean()


def entropy_loss(logits: Tensor, valid: Tensor) -> Tensor:
    """-Σ H(π(· | s_t)), which keeps the policy exploring. logits [T, B, A]."""
    return -(Categorical(logits=logits, validate_args=False).entropy() * valid).sum(0).mean()


def pixel_change(frames: Tensor, cell: int = 4) -> Tensor:
    """How much each cell changes. [T+1, B, H, W, C] -> [T, B, H / cell, W / cell]

    The slides say "absolute change in average intensity"; like the public code, we average the absolute change.
    """
    change = frames.float().diff(dim=0).abs_()
    return F.avg_pool2d(change.flatten(3), (cell, cell * frames.shape[4]))  # the mean over a cell and its channels


def pixel_rewards(frames: Tensor) -> Tensor:
    """r^(c), for the 20x20 cells of the central 80x80 pixels. [T+1, B, 84, 84, 3] -> [T, B, 20, 20], in [0, 1]"""
    return pixel_change(frames[:, :, 2:-2, 2:-2]) / 255


def dueling(maps: Tensor) -> Tensor:
    """Q = V + A - mean A over the actions (Wang et al.). [T+1, B, 1 + A, ...] -> [T+1, B, A, ...]"""
    value, advantage = maps[:, :, :1], maps[:, :, 1:]
    return advantage + (value - advantage.mean(2, keepdim=True))


def q_learning_loss(q: Tensor, actions: Tensor, rewards: Tensor, discounts: Tensor, valid: Tensor) -> Tensor:
    """Σ_c L_Q^(c): n-step Q-learning in every cell c of a grid.

    q [T+1, B, A, rows, columns]; rewards [T, B, rows, columns]; actions, discounts and valid [T, B].
    """
    actions, discounts, valid = (x[:, :, None, None] for x in (actions, discounts, valid))  # alike in every cell
    taken = q[:-1].take_along_dim(actions[:, :, None], dim=2).squeeze(2)  # Q(s_t, a_t)
    best = q.detach().amax(2)  # max_a Q(s_t, a)
    return squared_error(taken, n_step_returns(rewards, discounts, best, valid), valid)


def reward_prediction_loss(logits: Tensor, rewards: Tensor) -> Tensor:
    """L_RP: is the next reward negative, zero or positive? logits [B, 3]; rewards [B]."""
    return F.cross_entropy(logits, rewards.sign().long() + 1)


def control_task(agent: Agent, target_cnn: CNN, outputs: Tensor, steps: Steps, args: Args) -> Tensor:
    """Pixel control, or one of the slides' alternatives. Those are scaled to its 400 cells, so that one λ suits all."""
    maps = agent.decode(outputs)
    actions, _, discounts, valid = steps.transitions(args.control_gamma)
    if args.control == "pixel":
        return q_learning_loss(dueling(maps), actions, pixel_rewards(steps.frame), discounts, valid)
    if args.control == "change":  # with no future, control is mere prediction
        return q_learning_loss(dueling(maps), actions, pixel_rewards(steps.frame), 0 * discounts, valid)
    if args.control == "feature":  # each of 32 x 81 units is a cell, whose reward is its own activation
        q, rewards = dueling(maps).flatten(4), target_cnn(steps.frame[1:]).float().flatten(3)
        rewards = rewards / rewards.amax((2, 3), keepdim=True).clamp(min=1)  # in [0, 1], however large features grow
        return q_learning_loss(q, actions, rewards, discounts, valid) * CELLS / rewards[0, 0].numel()
    frames = steps.frame.movedim(4, 2) / 255  # reconstruction
    return squared_error(maps, frames, valid=torch.tensor(True)) * CELLS / frames[0, 0].numel()


def values_and_returns(agent: Agent, outputs: Tensor, steps: Steps, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """V(s_t), its target R_t, and `valid`. Each [T, B]: the last row only bootstraps."""
    _, rewards, discounts, valid = steps.transitions(gamma)
    values = agent.value(outputs).squeeze(2)
    return values[:-1], n_step_returns(rewards, discounts, values, valid), valid


def compute_losses(
    agent: Agent, target_cnn: CNN, rollout: Steps, replay: Replay, args: Args
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The terms of L_UNREAL, each with its weight, and what else is worth a chart."""
    replayed = replay.sequences(args.num_steps + 1, drawn=bool(args.lambda_pc or args.lambda_vr))
    rollout_outputs, replayed_outputs = agent.outputs(rollout, replayed)  # each [T+1, B, hidden]
    losses, charts = {}, {}

    # On-policy, from the rollout: L_A3C
    logits = agent.policy(rollout_outputs[:-1])
    values, returns, valid = values_and_returns(agent, rollout_outputs, rollout, args.gamma)
    losses["policy"] = policy_loss(logits, rollout.action[1:], returns - values, valid)
    losses["entropy"] = args.ent_coef * entropy_loss(logits, valid)
    losses["value"] = args.vf_coef * squared_error(values, returns, valid)

    # Off-policy, from the replay: Σ_c L_Q, L_VR and L_RP
    if args.lambda_pc:
        losses["control"] = args.lambda_pc * control_task(agent, target_cnn, replayed_outputs, replayed, args)
    if args.lambda_vr:
        values, returns, valid = values_and_returns(agent, replayed_outputs, replayed, args.gamma)
        losses["value_replay"] = args.lambda_vr * squared_error(values, returns, valid)
    if args.lambda_rp and (sample := replay.sample_skewed()):
        frames, rewards = sample
        logits = agent.predict_reward(frames)
        losses["reward_prediction"] = args.lambda_rp * reward_prediction_loss(logits, rewards)
        charts["accuracy/reward_prediction"] = (logits.argmax(1) - 1 == rewards.sign()).float().mean().item()
    return losses, charts


# ------------------------------------------------ Asynchronous updates -----------------------------------------------


class Shared:
    """The weights and the optimiser's statistics as flat vectors, which all workers read and write without locks."""

    def __init__(self, args: Args, agent: Agent) -> None:
        self.args, self.num_actions = args, agent.num_actions
        self.weights = nn.utils.parameters_to_vector(agent.parameters()).detach().share_memory_()
        self.mean = torch.zeros_like(self.weights).share_memory_()
        self.square = torch.full_like(self.weights, float(args.optimizer == "rmsprop")).share_memory_()
        self.updates = torch.zeros(()).share_memory_()
        self.steps = torch.zeros(args.workers, dtype=torch.long).share_memory_()  # each worker counts its own

    def pull(self) -> tuple[Tensor, int]:
        """The weights, and the agent steps taken so far."""
        return self.weights, int(self.steps.sum())

    def push(self, rank: int, gradient: Tensor, steps: int) -> None:
        """Descend along a worker's gradient, which it took from `steps` agent steps."""
        rate = self.args.learning_rate * max(0, 1 - int(self.steps.sum()) / self.args.total_timesteps)
        self.weights.sub_(self.adam(gradient) if self.args.optimizer == "adam" else self.rmsprop(gradient), alpha=rate)
        self.steps[rank] += steps

    def adam(self, gradient: Tensor, beta1: float = 0.9, beta2: float = 0.999) -> Tensor:
        t = int(self.updates.add_(1))
        self.mean.lerp_(gradient, 1 - beta1)
        self.square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        unbias = math.sqrt(1 - beta2**t) / (1 - beta1**t)
        step = self.square.add(1e-16).rsqrt_().mul_(self.mean).mul_(unbias)  # mean / √square
        return step.clamp_(-3, 3)  # a race between workers can keep a write to `mean` and lose that to `square`

    def rmsprop(self, gradient: Tensor, decay: float = 0.99) -> Tensor:
        """TensorFlow's: unlike torch's, it starts `square` at 1 and puts ε under the root."""
        self.square.lerp_(gradient.square(), 1 - decay)
        return gradient / (self.square + 0.1).sqrt()


def load_weights(agent: Agent, weights: Tensor) -> None:
    parameters = list(agent.parameters())
    for parameter, chunk in zip(parameters, weights.split([p.numel() for p in parameters]), strict=True):
        parameter.data.copy_(chunk.view_as(parameter))


def clipped_gradient(loss: Tensor, agent: Agent, max_norm: float) -> Tensor:
    """∇loss as one vector, no longer than `max_norm`."""
    gradients = torch.autograd.grad(loss, list(agent.parameters()), materialize_grads=True)
    gradient = torch.cat([gradient.flatten().float() for gradient in gradients])
    norm = float(gradient.norm())
    check(math.isfinite(norm + loss.item()), f"training diverged: a loss is not finite ({loss}, gradient norm {norm})")
    return gradient.mul_(max_norm / max(norm, max_norm))


Report = tuple[int, list[tuple[float, int]], dict[str, float]]  # of an update: its steps, episodes and charts


def learn(rank: int, args: Args, shared: Shared) -> Iterator[Report]:
    """One A3C worker: copy the shared weights, act for T steps, send back the gradient of L_UNREAL."""
    agent = accelerate(Agent(args, shared.num_actions), args)
    replay, target_period = Replay(args.replay_size, args.num_envs), -1
    with ExitStack() as stack:
        envs = [stack.enter_context(closing(make_env(args.env, args.coarse_render))) for _ in range(args.num_envs)]
        actor = Actor(envs, args.hidden_size, seed=[args.seed, 0, rank, shared.pull()[1]])
        replay.add(actor.now)
        while True:
            weights, step = shared.pull()
            if step >= args.total_timesteps:
                return
            load_weights(agent, weights)
            if step // args.target_frequency > target_period:  # feature control's target network
                target_period = step // args.target_frequency
                target_cnn = copy.deepcopy(agent.cnn).requires_grad_(False)

            actor.episodes = []
            rollout = actor.unroll(agent, args.num_steps)
            replay.add(fresh := rollout.at(np.s_[1:]))  # its first row was the last of the rollout before
            losses, charts = compute_losses(agent, target_cnn, rollout, replay, args)
            loss = torch.stack(list(losses.values())).sum()  # L_UNREAL
            steps = int(fresh.age.count_nonzero())
            shared.push(rank, clipped_gradient(loss, agent, args.max_grad_norm), steps)
            yield steps, actor.episodes, charts | {f"losses/{name}_loss": term.item() for name, term in losses.items()}


def train(args: Args, launch: Callable[..., Generator[Report, None, None]] | None = None) -> Path:
    """Run `learn` in every worker, or where `launch` runs it, while this process logs and saves. Returns the folder."""
    with open_run(args, local=launch is None) as run:
        with closing((launch or in_workers)(learn, run.args, run.shared, run.stop)) as reports:
            for report in reports:
                run.log(*report)
    return run.folder


def play(rank: int, args: Args, folder: Path) -> Iterator[tuple[int, float, bool] | None]:
    """One worker's share of the evaluation, under the base policy: each episode's number, score, and whether cut."""
    agent = load_agent(load_checkpoint(folder))
    with closing(make_env(args.env, args.coarse_render)) as env:
        for episode in range(rank, args.eval_episodes, args.workers):
            actor = Actor([env], args.hidden_size, seed=[args.seed, 1, episode])
            film = [actor.outcomes[0].frame] if args.capture_video and episode == 0 else []
            while not actor.episodes and actor.ages[0] < LONGEST_EPISODE:
                actor.step(agent)
                if film:
                    film.append(actor.outcomes[0].frame)
                if actor.ages[0] % 100 == 0:
                    yield None  # a worker that speaks finds out whether its parent is gone
            if film:
                write_clip(folder / "videos" / "train.mp4", film)
            yield episode, actor.totals[0], not actor.episodes


def evaluate(args: Args, folder: Path) -> None:
    args, scores = replace(args, workers=min(args.workers, usable_cores(), args.eval_episodes or 1)), {}
    with claim(folder):
        if args.eval_episodes:
            with deferred_signals() as stop, closing(in_workers(play, args, folder, stop)) as messages:
                played = sorted(progress_bar(filter(None, messages), total=args.eval_episodes, unit="episode"))
            _, returns, cut = map(list, zip(*played, strict=True))
            scores["train"] = {"mean": np.mean(returns), "std": np.std(returns), "returns": returns, "cut": sum(cut)}
            if any(cut):
                say(f"{sum(cut)} of the episodes had not ended after {LONGEST_EPISODE:,} steps, and were cut there.")
        write_results(folder / "results.json", saved := load_checkpoint(folder), scores)
    say(f"Results of {saved['step']:,} steps are in {folder / 'results.json'}")


# ================================================ The paper ends here ================================================
# --------------------------------------------- Families of environments ----------------------------------------------


def family_of(name: str) -> tuple[str, str]:
    """The family that `--env` names, and the environment's name within it."""
    prefix, _, rest = ("doom", "", name) if name.lower().endswith(".cfg") else name.strip().partition("/")
    if prefix.lower() in ("doom", "dm_control", "dmlab"):
        return prefix.lower(), rest
    games = (letters(game) for game, spec in gym.registry.items() if "ale_py" in str(spec.entry_point))
    return "atari" if letters(name.rpartition(":")[2]) in games else "gymnasium", name


def make_env(name: str, coarse_render: bool = False) -> Env:
    families: dict[str, Any] = {"doom": Doom, "dm_control": partial(Control, coarse=coarse_render), "dmlab": Lab}
    family, name = family_of(name)
    return families[family](name) if family in families else Gymnasium(name, atari=family == "atari")


def shrink(image: np.ndarray) -> np.ndarray:
    if max(image.shape) <= 2 * SIDE:  # bilinear skips no pixel yet, and is six times as fast
        return cv2.resize(image, (SIDE, SIDE))
    image = cv2.resize(image, [max(side, SIDE) for side in image.shape[1::-1]])  # INTER_AREA skips if a side grows
    return cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


class Doom:
    """A bundled ViZDoom scenario or the path of a `.cfg`, with one action for each button.

    The score has the scenario's living reward, which would make every step a rewarding one. We train on
    events instead: its other rewards, -1 for dying and, in health gathering, +1 for a medkit.
    """

    repeat = REPEAT

    def __init__(self, scenario: str) -> None:
        import vizdoom

        if scenario.lower().endswith(".cfg"):
            self.name = str(config := Path(scenario).expanduser().resolve())
        else:
            bundled = {path.stem: path for path in Path(vizdoom.scenarios_path).glob("*.cfg")}
            config = bundled[find_name(scenario, bundled, "doom/")]
            self.name = f"doom/{config.stem}"
            check(not config.stem.startswith(("cig", "multi")), f"--env {self.name} needs several players")
            check(config.stem != "oblige", f"--env {self.name} needs maps that ViZDoom lacks")
        self.game = game = vizdoom.DoomGame()
        check(config.is_file() and game.load_config(str(config)), f"--env {self.name} is missing, or has a bad line")
        if self.name == "doom/freedoom1":  # its file names no map
            game.set_doom_map("E1M1")
        base = Path(game.get_doom_game_path() or "freedoom2.wad")
        base = base if base.exists() else Path(vizdoom.root_path, base.name)
        wads, level = [Path(game.get_doom_scenario_path() or base), base], game.get_doom_map().upper()
        for wad in wads:
            check(wad.is_file(), f"--env {self.name} needs maps from {wad}, which is missing")
        found = any(level.encode() in wad.read_bytes().upper() for wad in wads)
        check(found, f"--env {self.name}: there is no {level} in {wads[0]}")  # the engine would wait for it for ever
        buttons = [button for button in game.get_available_buttons() if vizdoom.is_binary_button(button)]
        check(buttons, f"--env {self.name} has no on-off button")
        self.num_actions, self.medkits = len(buttons), config.stem.startswith("health_gathering")
        self.time_limit = game.get_episode_timeout() or sys.maxsize
        game.set_config({
            "episode_timeout": 0,  # we keep the time, since the engine's own timeout withholds the last frame
            "available_buttons": buttons, "available_game_variables": [vizdoom.HEALTH], "mode": vizdoom.PLAYER,
            "screen_resolution": vizdoom.RES_160X120, "screen_format": vizdoom.RGB24, "window_visible": False,
            "audio_buffer_enabled": False, "automap_buffer_enabled": False, "doom_config_path": os.devnull,
        })  # fmt: skip

    def reset(self, seed: int | None = None) -> np.ndarray:
        if not self.game.is_running():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # the engine litters its working folder
                self.game.init()
            for link in Path("/dev/shm").glob(f"ViZDoom*{self.game.get_instance_id()}"):
                link.unlink()  # both ends hold these open by now, and a killed worker could not remove them
        if seed is not None:
            self.game.set_seed(seed)
        self.game.new_episode()
        self.time_left = self.time_limit
        self.look()
        return self.frame

    def look(self) -> None:
        state: Any = self.game.get_state()
        if state is not None:  # a terminal has no picture, so the last one stays
            self.frame, self.health = shrink(state.screen_buffer), state.game_variables[0]

    def step(self, action: int) -> Outcome:
        game, health, tics = self.game, self.health, min(REPEAT, self.time_left)
        score = game.make_action([button == action for button in range(self.num_actions)], tics)
        self.time_left -= tics
        self.look()
        lived = range(tics + 1) if game.is_episode_finished() else [tics]  # the engine does not say when a map ended
        event = min((round(score - count * game.get_living_reward(), 6) for count in lived), key=abs)
        medkit = self.medkits and self.health > health
        reward = -1.0 if game.is_player_dead() else 1.0 if medkit else event
        return Outcome(self.frame, score, reward, game.is_episode_finished(), truncated=self.time_left == 0)

    def close(self) -> None:
        self.game.close()


class Gymnasium:
    """Atari, with Gymnasium's preprocessing but in colour, or any other environment of images and discrete actions."""

    def __init__(self, name: str, atari: bool) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.name = name if ":" in name else find_name(name, gym.registry)  # `module:Id` registers itself
        try:
            env = gym.make(self.name, frameskip=1) if atari else gym.make(self.name)
        except (gym.error.Error, ImportError) as error:
            fail(f"--env {name}: {error}")
        if atari:
            noops = 30 if env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP" else 0
            env = gym.wrappers.AtariPreprocessing(env, noop_max=noops, grayscale_obs=False)
        self.env, self.repeat, images, actions = env, REPEAT if atari else 1, env.observation_space, env.action_space
        if not isinstance(actions, gym.spaces.Discrete):
            fail(f"--env {name} must have discrete actions, not {actions}")
        if not (isinstance(images, gym.spaces.Box) and len(images.shape) > 1 and images.is_bounded()):
            fail(f"--env {name} must have bounded image observations, not {type(images).__name__} of {images.shape}")
        self.num_actions, self.first_action = int(actions.n), int(actions.start)
        self.low, self.span = images.low, np.maximum(images.high - images.low.astype(float), 1e-30)
        self.is_bytes = images == gym.spaces.Box(0, 255, images.shape, np.uint8)
        shape = np.atleast_3d(images.low).shape
        self.channel_axis = 2 if shape[2] in (1, 3) else 0
        single = len(shape) == 3 and shape[self.channel_axis] in (1, 3)
        check(single, f"--env {name}: {shape} is not one gray or RGB frame. Drop any alpha; the LSTM needs no stack")
        if not atari:
            contrast = np.ptp(self.levels(env.reset(seed=0)[0]))
            check(not 0 < contrast < 8, f"--env {name}: its first frame is nearly flat within its bounds, {images}")

    def levels(self, image: Any) -> np.ndarray:
        """From the bounds of the observation space to 0 and 255."""
        levels = (np.asarray(image, float) - self.low) * (255 / self.span) + 1e-3  # k / 255 must come to k
        check(-0.5 < levels.min() and levels.max() < 255.5, f"--env {self.name}: a frame leaves its space's bounds")
        return levels

    def picture(self, image: Any) -> np.ndarray:
        image = np.asarray(image)
        pixels = image if self.is_bytes and image.dtype == np.uint8 else self.levels(image).astype(np.uint8)
        pixels = np.moveaxis(np.atleast_3d(pixels), self.channel_axis, 2)
        return shrink(pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels)

    def reset(self, seed: int | None = None) -> np.ndarray:
        return self.picture(self.env.reset(seed=seed)[0])

    def step(self, action: int) -> Outcome:
        image, reward, terminated, truncated, _ = self.env.step(self.first_action + action)
        return Outcome(self.picture(image), float(reward), float(reward), bool(terminated), bool(truncated))

    def close(self) -> None:
        self.env.close()


class Control:
    """A dm_control task from pixels, with each actuator at its minimum, zero or maximum."""

    repeat = REPEAT

    def __init__(self, name: str, coarse: bool) -> None:
        choose_renderer()
        from dm_control import mujoco, suite

        task = find_name(name.removesuffix("-v0"), map("-".join, suite.ALL_TASKS), "dm_control/")
        self.name, self.sim = f"dm_control/{task}", suite.load(*task.split("-"))
        bounds = self.sim.action_spec()
        check(not task.startswith("lqr"), f"--env {self.name} has unbounded actions and no time limit")
        check(bounds.shape[0] <= 3, f"--env {self.name} has {bounds.shape[0]} actuators; the limit is 3")
        levels = [(low, 0.0, high) for low, high in zip(bounds.minimum, bounds.maximum, strict=True)]
        self.controls = np.array(list(itertools.product(*levels)))
        self.num_actions = len(self.controls)
        canvas, quality = self.sim.physics.model.vis.global_, self.sim.physics.model.vis.quality
        canvas.offwidth = canvas.offheight = SIDE  # the same pixels, with less to clear
        if coarse:
            quality.shadowsize, quality.numslices, quality.numstacks, quality.numquads = 256, 8, 4, 1
        self.camera = mujoco.Camera(self.sim.physics, SIDE, SIDE, camera_id=0)

    def reset(self, seed: int | None = None) -> np.ndarray:
        if seed is not None:
            self.sim.task.random.seed(seed)
        self.sim.reset()
        return self.camera.render().copy()

    def step(self, action: int) -> Outcome:
        timesteps = [self.sim.step(self.controls[action]) for _ in range(REPEAT)]  # 4 divides an episode's 1,000
        score = float(sum(timestep.reward for timestep in timesteps))
        return Outcome(self.camera.render().copy(), score, score / REPEAT, truncated=timesteps[-1].last())

    def close(self) -> None:
        self.sim.physics.free()


class Lab:
    """A level of DeepMind Lab, with the usual nine actions. Lab does not tell a time limit from a terminal."""

    repeat, num_actions = REPEAT, 9
    MOVES = (  # turn, strafe, advance, fire
        (0, 0, 1, 0), (0, 0, -1, 0), (0, -1, 0, 0), (0, 1, 0, 0), (-20, 0, 0, 0), (20, 0, 0, 0),
        (-20, 0, 1, 0), (20, 0, 1, 0), (0, 0, 0, 1),
    )  # fmt: skip

    def __init__(self, level: str) -> None:
        self.name, config = f"dmlab/{level}", {"width": str(SIDE), "height": str(SIDE), "fps": "60"}
        try:
            self.lab = import_module("deepmind_lab").Lab(level, ["RGB_INTERLEAVED"], config=config)
        except ImportError as error:
            fail(f"--env {self.name} needs deepmind_lab, built from source, and its `imp` and `pkg_resources`: {error}")
        except (RuntimeError, ValueError) as error:
            fail(f"--env {self.name}: {error}")

    def reset(self, seed: int | None = None) -> np.ndarray:
        if seed is not None:
            self.seeds = np.random.default_rng(seed)
        self.lab.reset(seed=int(self.seeds.integers(2**31)))
        self.frame: np.ndarray = self.lab.observations()["RGB_INTERLEAVED"]
        return self.frame

    def step(self, action: int) -> Outcome:
        turn, strafe, advance, fire = self.MOVES[action]
        reward = self.lab.step(np.array([turn, 0, strafe, advance, fire, 0, 0], np.intc), num_steps=REPEAT)
        if self.lab.is_running():  # a terminal has no picture, so the last one stays
            self.frame = self.lab.observations()["RGB_INTERLEAVED"]
        return Outcome(self.frame, reward, reward, terminated=not self.lab.is_running())

    def close(self) -> None:
        self.lab.close()


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_name(name: str, names: Iterable[str], family: str = "") -> str:
    """The known name that differs from `name` at most in case and punctuation."""
    known = {letters(known): known for known in names}
    if letters(name) not in known:
        nearest = ", ".join(family + known[near] for near in difflib.get_close_matches(letters(name), known, cutoff=0))
        hint = "" if family else ". Other families begin with doom/, dm_control/ or dmlab/"
        fail(f"--env {family}{name} is unknown. Nearest: {nearest}{hint}")
    return known[letters(name)]


def choose_renderer() -> None:
    """dm_control reads MUJOCO_GL on import, and by itself would ask for a display."""
    import_module("torch._dynamo")  # it loads Triton, which crashes if Mesa has loaded its own LLVM first
    if sys.platform == "linux":
        installed, wanted = "egl" if ctypes.util.find_library("EGL") else "osmesa", os.getenv("PYOPENGL_PLATFORM", "")
        os.environ.setdefault("MUJOCO_GL", {"": installed, "egl": "egl", "osmesa": "osmesa"}.get(wanted, "glfw"))
    warnings.filterwarnings("error", module="glfw")  # it only warns of a missing display
    try:
        physics = import_module("dm_control.mujoco").Physics.from_xml_string("<mujoco/>")
        physics.render(8, 8)
        physics.free()
    except Exception as error:  # each back end has its own way to fail
        fail(
            f"no working OpenGL with MUJOCO_GL={os.getenv('MUJOCO_GL')} ({error}). On Debian or Ubuntu: "
            "apt install libegl1 libopengl0 libgl1 libgl1-mesa-dri, and unset MUJOCO_GL and PYOPENGL_PLATFORM"
        )


# --------------------------------------------------- Acceleration ----------------------------------------------------


def precision(args: Args) -> torch.dtype:
    has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if args.accelerate and has_bf16 else torch.float32


class FoldedConv(nn.Conv2d):
    """The same strided convolution, with each stride's columns read as channels: 3 channels starve the vector units."""

    def forward(self, x: Tensor) -> Tensor:
        stride = self.stride[1]
        if any(self.padding) or x.shape[3] % stride or self.kernel_size[1] % stride:
            return super().forward(x)
        x, kernel = (t.movedim(1, 3).unflatten(2, (-1, stride)).flatten(3).movedim(3, 1) for t in (x, self.weight))
        return F.conv2d(x, kernel, self.bias, stride=(stride, 1))


class SteppingLSTM(nn.LSTM):
    """The same LSTM. Its kernel for sequences repacks the weights at every call, which one step cannot repay."""

    def forward(self, x: Any, state: Any = None) -> Any:
        if len(x) > 1:
            return super().forward(x, state)
        h, c = torch.lstm_cell(x[0], (state[0][0], state[1][0]), *self.parameters())
        return h[None], (h[None], c[None])


def accelerate(agent: Agent, args: Args) -> Agent:
    """Rebuild a worker's agent from faster layers. The shared weights, the LSTM and the losses stay fp32."""
    if not args.accelerate:
        return agent
    weights = agent.state_dict()
    for i, conv in enumerate(agent.cnn.convs):
        if isinstance(conv, nn.Conv2d):
            shape: Any = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
            agent.cnn.convs[i] = FoldedConv(*shape)
    agent.lstm = SteppingLSTM(agent.lstm.input_size, agent.lstm.hidden_size)
    agent.load_state_dict(weights)
    for trunk in agent.modules():
        if isinstance(trunk, Trunk):
            trunk.to(precision(args))
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, to save its page faults
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    return agent


# -------------------------------- Plumbing: processes, files, messages, command line --------------------------------

FORMAT = {"script": "unreal_a3c", "format_version": 2}
OLDER_RUNS: dict[str, Any] = {"center_frames": False, "coarse_render": False}  # from before they had these flags
# These say where and how a run is carried out; the others are its settings, which cannot change once it has begun.
FREE_FLAGS = """eval resume run_dir eval_episodes capture_video checkpoint_seconds track device accelerate
    workers""".split()


class Parcel(partial):
    """A call that travels with this script's code as it stands now, so that a loss replaced in a notebook counts."""

    def __reduce__(self) -> Any:
        class Pickler(cloudpickle.Pickler):  # with multiprocessing's rules too, by which shared tensors stay shared
            dispatch_table = {**ForkingPickler(io.BytesIO()).dispatch_table, **cloudpickle.Pickler.dispatch_table}

            def reducer_override(self, obj: Any) -> Any:
                if isinstance(obj, CodeType):  # cloudpickle drops its file's name, which a traceback needs
                    return marshal.loads, (marshal.dumps(obj),)
                if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # and refuses these, as torch.backends
                    return import_module, (obj.__name__,)
                return super().reducer_override(obj)

        cloudpickle.register_pickle_by_value(sys.modules[__name__])
        Pickler(contents := io.BytesIO()).dump(partial(self.func, *self.args))
        return cloudpickle.loads, (contents.getvalue(),)


def in_workers(job: Callable[..., Iterator[Any]], args: Args, data: Any, stop: list[int]) -> Generator[Any, None, None]:
    """Run `job(rank, args, data)` in each worker process, and yield all that they yield until `stop` fills."""
    # Through a fork server the workers share one copy of the libraries. The path of its socket must be short.
    context: Any = multiprocessing.get_context("forkserver" if len(tempfile.gettempdir()) < 70 else "spawn")
    context.set_forkserver_preload(["ale_py", "av", "cv2", "pydantic.dataclasses", "torch.utils.tensorboard", "tyro"])
    specs = {name: spec for name, spec in gym.registry.items() if name == args.env}  # one that a notebook registered
    workers: dict[Any, Any] = {}  # by our end of the pipe
    try:
        for rank in range(args.workers):
            ours, theirs = context.Pipe(duplex=False)
            call = Parcel(serve, theirs, dict(os.environ), specs, job, rank, args, data)
            workers[ours] = context.Process(target=call, name=f"worker {rank}")
            workers[ours].start()
            theirs.close()
        running = list(workers)
        while running and not stop:
            ready: list[Any] = multiprocessing.connection.wait(running, timeout=0.2)
            for pipe in ready:
                try:
                    message = pipe.recv()
                except EOFError:
                    running.remove(pipe)
                    (worker := workers[pipe]).join()
                    check(stop or worker.exitcode == 0, f"{worker.name} died with exit code {worker.exitcode}")
                    continue
                if isinstance(message, SystemExit):
                    check(stop, f"{workers[pipe].name} failed: {message.code}")
                else:
                    yield message
    finally:
        for pipe in workers:
            pipe.close()  # a worker's next message fails, and it closes its environments
        deadline = time.monotonic() + 5
        for worker in (worker for worker in workers.values() if worker.pid):
            worker.join(max(0, deadline - time.monotonic()))
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # whatever is left of it, engines included
            worker.kill()


def serve(pipe: Any, environ: Any, specs: Any, job: Callable[..., Any], rank: int, args: Args, data: Any) -> None:
    """The life of a worker process. When its parent ends, even by SIGKILL, the pipe breaks and it ends too."""
    os.set_inheritable(pipe.fileno(), False)  # or the engines would hold it open after this worker died
    os.setsid()  # a group of its own, so that one signal ends it with its engines
    os.environ.update(environ)
    gym.registry.update(specs)
    if sys.platform == "linux" and args.workers % len(cores := sorted(os.sched_getaffinity(0))) == 0:
        os.sched_setaffinity(0, [cores[rank % len(cores)]])  # its engines follow, and wake far faster on its core
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # idle weights' statistics decay to numbers that are slow to compute with
    cv2.setNumThreads(1)
    with suppress(BrokenPipeError):
        try:
            with closing(job(rank, args, data)) as messages:
                for message in messages:
                    pipe.send(message)
        except SystemExit as error:
            pipe.send(SystemExit(str(error).removeprefix("error: ")))
        except Exception:
            pipe.send(SystemExit(traceback.format_exc()))


class Run:
    """What a run writes while it trains: TensorBoard and `checkpoint.pt`."""

    def __init__(self, args: Args, folder: Path, env: Env, stop: list[int]) -> None:
        self.args, self.folder, self.stop, self.window = args, folder, stop, list[dict[str, float]]()
        self.machine: dict[str, Any] = {package: metadata.version(package) for package in ("torch", "gymnasium")}
        self.machine |= {"device": "cpu", "precision": "bf16" if precision(args) == torch.bfloat16 else "fp32"}
        self.machine |= {"workers": args.workers, "action_repeat": env.repeat}
        saved = load_checkpoint(folder) if args.resume else {}
        check_resumable(args, saved) if saved else check_unused(folder)
        check(not saved or "optimizer" in saved, f"--resume {folder}: its checkpoint was stripped of the optimiser")
        torch.manual_seed(args.seed)
        self.agent = load_agent(saved) if saved else Agent(args, env.num_actions)
        self.shared = Shared(args, self.agent)
        for name, tensor in saved.get("optimizer", {}).items():
            getattr(self.shared, name).copy_(tensor)
        self.shared.steps[0] = self.step = saved.get("step", 0)
        self.id, self.curve = saved.get("id", uuid.uuid4().hex), saved.get("curve", [])  # step, mean score
        self.started = time.monotonic() - saved.get("seconds", 0)
        for log in folder.glob("events.out.*.train") if "logs" in saved else []:  # TensorBoard would keep later points
            os.truncate(log, saved["logs"].get(log.name, 0))
        self.save()
        self.writer = open_tensorboard(args, folder, self.step, self.id)
        say("\n".join(f"{key}: {value}" for key, value in (self.machine | {"run": folder}).items()))
        self.bar = progress_bar(initial=self.step, total=args.total_timesteps, unit="step", smoothing=0.02)

    def log(self, steps: int, episodes: list[tuple[float, int]], scalars: dict[str, float]) -> None:
        self.step += steps
        self.window.append(scalars)
        points = {}
        if episodes:
            points["charts/episodic_return"], points["charts/episodic_length"] = np.mean(episodes, axis=0).tolist()
            self.curve.append((self.step, points["charts/episodic_return"]))
            self.bar.set_postfix_str(f"return {np.mean([score for _, score in self.curve[-20:]]):.4g}", refresh=False)
        if len(self.window) == 20 or self.step >= self.args.total_timesteps:  # means over 20 updates
            points |= {tag: np.mean([row[tag] for row in self.window if tag in row]) for tag in scalars}
            points["charts/SPS"], self.window = self.step / (time.monotonic() - self.started), []
        for tag, value in points.items():
            self.writer.add_scalar(tag, value, self.step)
        self.bar.update(min(self.step, self.args.total_timesteps) - self.bar.n)
        if time.monotonic() - self.saved_at > self.args.checkpoint_seconds:
            self.writer.flush()
            self.save()

    def save(self) -> None:
        weights, step = self.shared.pull()
        load_weights(self.agent, weights)
        check(all(p.isfinite().all() for p in self.agent.parameters()), "training diverged: a weight is not finite")
        saved = FORMAT | {"id": self.id, "args": asdict(self.args), "machine": self.machine, "curve": self.curve}
        saved |= {"agent": self.agent.state_dict(), "num_actions": self.agent.num_actions}
        saved |= {"optimizer": {name: getattr(self.shared, name).clone() for name in ("mean", "square", "updates")}}
        saved |= {"step": step, "sim_steps": step * self.machine["action_repeat"]}
        saved |= {"logs": {log.name: log.stat().st_size for log in self.folder.glob("events.out.*.train")}}
        save_checkpoint(self.folder, saved | {"seconds": time.monotonic() - self.started})
        self.saved_at = time.monotonic()


@contextmanager
def open_run(args: Args, local: bool) -> Iterator[Run]:
    with closing(make_env(args.env)) as env:
        check_settings(args := replace(args, env=env.name))
    check_room(args, env.num_actions, args.workers if local else 0)
    folder = run_folder(args.resume) if args.resume else Path(args.run_dir or fresh_folder(args)).expanduser()
    with claim(folder), deferred_signals() as stop:
        run = Run(args, folder, env, stop)
        with run.bar, run.writer:
            yield run
        run.save()


def say(text: str, stream: Any = None) -> None:
    """Print. A closed pipe or terminal must not end a run."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def check(condition: Any, message: str) -> None:
    if not condition:
        fail(message)


def flag(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')} {value}"


def settle(given: Any, validate: Callable[[Any], Args]) -> Args:
    """What `Args(...)` does with its arguments: lay them over `defaults`, and name any that is out of its range."""
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in (given.kwargs or {}).items()}
    try:
        args = validate(type(given)(given.args, flags))
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        fail(f"{flag(str(error['loc'][0]), error['input'])}: {error['msg'].replace('Input', 'it')}")
    vars(args).update({name: value for name, value in defaults(args.env, args.workers).items() if name not in flags})
    return args


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    partial_file = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_file.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial_file.replace(path)
    except OSError as error:
        partial_file.unlink(missing_ok=True)
        fail(f"cannot write {path}: {error.strerror}. The last checkpoint stands.")


def run_folder(path: Path | str) -> Path:
    """A file in a run folder, such as its checkpoint, stands for the folder."""
    return path.parent if (path := Path(path).expanduser()).is_file() else path


def save_checkpoint(folder: Path, saved: dict[str, Any]) -> None:
    """Scores that older weights earned move to `history`, so that none stands beside these."""
    if (results := folder / "results.json").exists():
        write_results(results, load_checkpoint(folder), {})  # format 1 did not say which weights earned a score
    torch.save(saved, buffer := io.BytesIO())
    write_atomically(folder / "checkpoint.pt", buffer.getbuffer())
    if results.exists():
        write_results(results, saved, {})


def load_tensors(path: Path) -> Any:
    check(path.is_file(), f"{path} is missing")
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # a foreign file can fail in many ways
        if archive.testzip() is None:  # torch writes checksums, but does not read them
            return torch.load(path, map_location="cpu", weights_only=True)
    fail(f"{path} is damaged, or is not a checkpoint of plain tensors")


def load_checkpoint(folder: Path | str) -> dict[str, Any]:
    saved = load_tensors(path := run_folder(folder) / "checkpoint.pt")
    check(isinstance(saved, dict) and saved.get("script") == FORMAT["script"], f"{path} is not from this script")
    found = saved["format_version"]
    check(found <= FORMAT["format_version"], f"{path} has format version {found}: it needs a newer script")
    for name in saved["args"].keys() - vars(Args()).keys():
        fail(f"{path} is from an edited script, with {flag(name, saved['args'][name])}. Open it with that script")
    return saved | {"args": OLDER_RUNS | saved["args"]}


def load_agent(saved: dict[str, Any]) -> Agent:
    agent = Agent(Args(**OLDER_RUNS | saved["args"]), saved["num_actions"])
    try:
        agent.load_state_dict(saved["agent"])
    except RuntimeError as error:
        fail(f"this checkpoint is from a script with other networks. Open it with that script. {error}")
    return agent


def write_results(path: Path, saved: dict[str, Any], scores: dict[str, Any]) -> None:
    """Add scores to `history`, which forgets none. `eval` shows each mode's longest on these very weights."""
    weights = hashlib.sha256(b"".join(t.numpy().tobytes() for _, t in sorted(saved["agent"].items()))).hexdigest()[:16]
    try:
        old = json.loads(path.read_bytes()) if path.exists() else {"history": []}
        if "history" not in old:  # format 1, where only the step and the seconds tell which checkpoint was scored
            same = (old["step"], old["seconds"]) == (saved["step"], saved["seconds"])
            origin = {"step": old["step"], "weights": weights if same else None}
            old["history"] = [score | origin | {"mode": mode} for mode, score in old["eval"].items()]
    except (ValueError, KeyError, TypeError):
        say(f"{path} is damaged, and is kept as {path.rename(path.with_suffix(f'.damaged-{time.time_ns()}'))}")
        old = {"history": []}
    new = [score | {"step": saved["step"], "weights": weights, "mode": mode} for mode, score in scores.items()]
    history = [score for score in old["history"] if score not in new] + new
    earned = sorted((score for score in history if score["weights"] == weights), key=lambda s: len(s["returns"]))
    shown = {score["mode"]: score for score in earned}
    settings = {name: value for name, value in saved["args"].items() if name not in FREE_FLAGS}
    results = FORMAT | {"env": settings["env"], "seed": settings["seed"], "weights": weights, "eval": shown}
    results |= {key: saved[key] for key in ("step", "sim_steps", "seconds", "machine", "curve")}
    write_atomically(path, json.dumps(results | {"settings": settings, "history": history}).encode())
    for mode, score in scores.items():
        say(f"{mode:<20}{score['mean']:7.1f} ± {score['std']:5.1f}  over {len(score['returns'])} episodes")


def write_clip(path: Path, frames: list[np.ndarray], zoom: int = 4) -> None:
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as clip:
        stream = clip.add_stream("h264", rate=25)
        stream.height = stream.width = zoom * SIDE
        for frame in frames:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        clip.mux(stream.encode())
    write_atomically(path, buffer.getbuffer())


def run_name(args: Args) -> str:
    return re.sub(r"[/\\:]", "_", f"{args.env}__{args.exp_name}__{args.seed}")


def open_tensorboard(args: Args, folder: Path, step: int, run_id: str) -> SummaryWriter:
    if args.track:
        options = {"id": run_id, "resume": "allow", "reinit": "finish_previous", "sync_tensorboard": True}
        import_module("wandb").init(project="unreal", name=run_name(args), config=asdict(args), **options)
    writer = SummaryWriter(str(folder), purge_step=step + 1, filename_suffix=".train", max_queue=1000, flush_secs=5)
    escape = partial(re.sub, r"[^\w ./+-]", lambda match: f"&#{ord(match[0])};")  # values stay text in Markdown
    rows = (f"|{name}|{escape(str(value))}|" for name, value in asdict(args).items())
    writer.add_text("hyperparameters", "|param|value|\n|-|-|\n" + "\n".join(rows), step)
    return writer


def progress_bar(items: Any = None, **options: Any) -> tqdm:
    """Redrawn in place on a terminal; a line every half minute in a log file."""
    if sys.stderr.isatty():
        return tqdm(items, miniters=0, **options)
    log = SimpleNamespace(write=lambda text: say(text.strip(), sys.stderr) if text.strip() else None)
    return tqdm(items, miniters=0, file=log, mininterval=30, **options)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP, so that the block can stop at a clean point, and exit after it."""
    caught: list[int] = []
    numbers = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    numbers = [s for s in numbers if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]  # under `nohup`
    numbers = numbers if threading.current_thread() is threading.main_thread() else []  # no other gets signals
    handlers = {s: signal.signal(s, lambda number, _: caught.append(number)) for s in numbers}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        say("Stopped. The run folder takes --resume and --eval.", sys.stderr)
        raise SystemExit(128 + caught[0])


def fresh_folder(args: Args) -> Path:
    """CleanRL's name. Runs that start within one second take the next free ones."""
    for stamp in itertools.count(int(time.time())):
        try:
            (folder := Path("runs", f"{run_name(args)}__{stamp}")).mkdir(parents=True)
            break
        except OSError as error:
            check(os.path.isdir(folder), f"cannot make {folder}: {error.strerror}. Name another with --run-dir")
    return folder


def check_unused(folder: Path) -> None:
    taken = any(any(folder.glob(name)) for name in ("checkpoint.pt", "results.json", "events.out.*"))
    check(not taken, f"--run-dir {folder} already holds a run; go on with it by --resume, or name another")


def claim(folder: Path) -> Any:
    """Hold the run folder against other processes, on other hosts too. The lock ends with this one, however it ends."""
    try:
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        fail(f"{folder} is in use by another process")
    except OSError as error:
        fail(f"--run-dir {folder} cannot be written: {error.strerror}")


def host_limits(root: Path = Path("/")) -> tuple[float, float]:
    """The bytes of memory and the cores that this process may use: the machine's, or a container's or SLURM job's."""
    memory = [psutil.virtual_memory().total, float(os.getenv("SLURM_MEM_PER_NODE", 0)) * 2**20]
    cores = [os.cpu_count() or 1, float(os.getenv("SLURM_CPUS_ON_NODE", 0))]
    for line in (root / "proc/self/cgroup").read_text().splitlines() if sys.platform == "linux" else []:
        _, controllers, group = line.split(":", 2)  # version 2 names no controller
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            for name in ("memory.max", "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    memory.append(int((folder / name).read_text()))
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress(OSError, ValueError):
                    quota, period = " ".join((folder / name).read_text() for name in names).split()
                    cores.append(int(quota) / int(period))
    return min(limit for limit in memory if limit > 0), min(limit for limit in cores if limit > 0)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else math.inf
    return math.ceil(min(allowed, host_limits()[1]))


def check_room(args: Args, num_actions: int, workers: int) -> None:
    """Refuse a run that would not fit on this host, with so many of its workers."""
    with torch.device("meta"):
        weights = 4 * sum(p.numel() for p in Agent(args, num_actions).parameters())
    engine = (3e7, 2e5) if family_of(args.env)[0] == "doom" else (0, 0)  # own, shared memory
    per_env = args.replay_size * (3 * SIDE**2 + 8 * args.hidden_size) + 5e5 * args.num_steps + engine[0]
    needs = {"memory": (8e8 + 8 * weights + workers * (5e7 + 8 * weights + args.num_envs * per_env), host_limits()[0])}
    if sys.platform == "linux":
        needs["/dev/shm"] = 3 * weights + workers * args.num_envs * engine[1], psutil.disk_usage("/dev/shm").free
    sizes = ", ".join(flag(name, getattr(args, name)) for name in ("workers", "num_envs", "hidden_size", "buffer_size"))
    for kind, (need, room) in needs.items():
        check(need < room, f"{sizes} need {need / 1e9:,.2f} GB of {kind}; the limit is {room / 1e9:.2f} GB")


def check_settings(args: Args) -> None:
    shortest = max(args.num_steps, 3 * bool(args.lambda_rp)) + 1
    check(args.replay_size >= shortest, f"--buffer-size {args.buffer_size} must hold a sequence of {shortest} frames")
    check(args.lambda_pc or args.control == "pixel", f"--control {args.control} contradicts --lambda-pc 0")
    check(args.device in ("auto", "cpu"), f"--device {args.device} is not available: A3C's workers run on the CPU")
    check(args.eval_episodes or not args.eval, "--eval contradicts --eval-episodes 0")
    check(args.eval_episodes or not args.capture_video, "--capture-video contradicts --eval-episodes 0")
    check(not args.track or util.find_spec("wandb"), "--track needs `pip install wandb`")


def check_resumable(args: Args, saved: dict[str, Any]) -> None:
    for name, value in saved["args"].items():
        if name not in [*FREE_FLAGS, "total_timesteps"] and getattr(args, name) != value:
            fail(f"{flag(name, getattr(args, name))} contradicts the saved run's {value}")
    reached = min(saved["step"], saved["args"]["total_timesteps"])
    check(args.total_timesteps >= reached, f"--total-timesteps {args.total_timesteps}: the run is at {saved['step']}")


def parse_args(argv: list[str] | None) -> tuple[Args, dict[str, Any] | None]:
    """Flags go over the defaults, or over the saved run's settings, which they may not contradict."""
    args, saved = tyro.cli(Args, args=argv), None
    folders = [flag(name, path) for name in ("run_dir", "resume", "eval") if (path := getattr(args, name)) is not None]
    check(len(folders) < 2, " contradicts ".join(folders))
    if (source := args.resume if args.eval is None else args.eval) is None:
        base = Args(env=args.env, workers=args.workers)
    else:
        base = replace(Args(**(saved := load_checkpoint(source))["args"]), run_dir=None, resume=None)
    if args.eval:
        episodes = base.eval_episodes or Args.eval_episodes
        base = replace(base, eval_episodes=episodes, workers=args.workers, capture_video=False, track=False)
    check_settings(args := tyro.cli(Args, args=argv, default=base))
    with closing(make_env(args.env)) as env:
        args.env = env.name
    if saved:
        check_resumable(args, saved)
    return args, saved


def main(argv: list[str] | None = None, launch: Callable[..., Any] | None = None) -> None:
    args, _ = parse_args(argv)
    evaluate(args, run_folder(args.eval) if args.eval else train(args, launch))


if __name__ == "__main__":
    main()
