# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "av>=19", "dm_control>=1.0.31", "filelock>=3.16", "gymnasium[classic-control,mujoco]>=1.1", "mujoco>=3.3.3",
#     "numpy>=1.26", "psutil>=6", "pydantic>=2.12", "tensorboard>=2.16", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0",
# ]
# [tool.uv]  # dm_control's suite never imports labmaze, which has no wheel past Python 3.12
# override-dependencies = ["labmaze; python_version < '3.13'"]
# ///
"""MSSA: Soft Actor-Critic from pixels with three self-supervised tasks, on dm_control.

Wu et al., "Multi-task Self-Supervised Adaptation for Reinforcement Learning". A feature extractor F feeds
SAC's networks P, a rotation head R, an inverse-dynamics head D, and CURL. Each part has its own objective (Eq. 9):

    F: L_Q + λ_rot L_r + λ_inv L_d + λ_curl L_c        P: L_Q + L_π        R: L_r        D: L_d

Where the paper is silent we follow PAD (Hansen et al.), whose set-up it mirrors. Read down to the line that says
where the paper ends. After it come `--robust`, Gymnasium's tasks, acceleration and plumbing.

Shapes: B batch, C channels of a stack (3 frames x RGB), H x W pixels, A actuators, Z latent units.

    python mssa_sac.py --env walker-walk --lambda-rot 1e-3      # the paper's agent, for a GPU
    python mssa_sac.py --env cartpole-balance --preset quick    # minutes on a CPU
    python mssa_sac.py --eval runs/RUN --video-dir clips
"""

import copy
import ctypes.util
import difflib
import gc
import hashlib
import io
import itertools
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import av
import filelock
import numpy as np
import psutil
import pydantic
import torch
import tyro
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Fraction = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1, le=1000)]
Width = Annotated[int, Field(ge=4, le=8192)]


@pydantic.dataclasses.dataclass(config={"allow_inf_nan": False, "extra": "forbid"})
class Args:
    """Train MSSA from pixels, then evaluate it in the paper's test environments."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "walker-walk"  # domain-task, or a Gymnasium id
    preset: Literal["paper", "quick"] = "paper"  # `quick` has other defaults, for a CPU; flags override them
    robust: bool = False  # also teach a student policy to ignore colours and backgrounds: sets the next two
    color_std: NonNegativeFloat = 0.0  # spread of the random colour map in the student's views
    texture_prob: Fraction = 0.0  # the chance that a random texture covers the backdrop of such a view
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # the same seed and flags give the same weights on a CPU
    total_timesteps: PositiveInt = 100_000  # agent steps of `action_repeat` simulator steps (Table I, as PAD counts)

    lambda_rot: NonNegativeFloat = 1e-3  # λ1 of Eq. 9, for rotation prediction; 0 switches the task off
    lambda_inv: NonNegativeFloat = 1e-3  # λ2 of Eq. 9, for inverse dynamics; 0 switches the task off
    lambda_curl: NonNegativeFloat = 1e-3  # λ3 of Eq. 9, for CURL; 0 switches the task off
    lambda_mode: Literal["joint", "separate"] = "joint"  # λ weighs a loss (Eq. 9), or is its own Adam's step size (PAD)
    gray_prob: Fraction = 0.3  # p of Sec. II-A: the chance that a training stack turns gray (RAD)

    buffer_size: PositiveInt = 100_000  # transitions in the replay (Table I)
    batch_size: Width = 128  # n_b (Table I)
    learning_starts: PositiveInt = 1000  # steps of random actions before learning (Table I)
    first_updates: NonNegativeInt = 1000  # updates made at once when learning starts (PAD)
    update_frequency: PositiveInt = 2  # the critics learn at every update; all else at one in this many (Table I)
    learning_rate: Rate = 1e-3  # Adam's step size for F, P, R and D (Table I)
    alpha_learning_rate: Rate = 1e-4  # Adam's step size for the temperature (Table I)
    initial_alpha: PositiveFloat = 0.1  # the temperature α at the start (Table I)
    gamma: Fraction = 0.99  # the discount γ (Table I)
    n_step: Count = 1  # steps from o_t to the "o_{t+1}" of a sampled transition; 1 in the paper
    tau: Rate = 0.01  # rate at which the target Q-functions follow the critics (PAD)
    encoder_tau: Rate = 0.05  # rate at which the target encoder, also CURL's key encoder, follows (PAD)

    action_repeat: Count | None = None  # simulator steps an action; by default it depends on the task (Table I)
    render_size: Count = 100  # side of a rendered frame (Table I)
    crop_size: Count = 84  # side of the crop that the network sees (Table I)
    coarse_render: bool = False  # fewer polygons and a smaller shadow map, which a small frame hardly shows
    conv_layers: Count = 11  # convolutions from the pixels to any head (Sec. III-A)
    shared_layers: Count = 8  # how many of them make up F (Sec. III-A)
    strided_layers: Count = 1  # how many have a stride of 2 (PAD); each has half the filters of the next
    filters: Width = 32  # channels of each convolution (Sec. III-A)
    hidden_size: Width = 1024  # units in each head's two hidden layers (PAD)
    layer_norm: bool = False  # normalise each head's first hidden layer
    conv_init: Literal["delta", "orthogonal"] = "delta"  # delta suits the deep network (PAD), orthogonal a shallow one
    pixel_mean: Fraction = 0.0  # subtracted from pixels in [0, 1]
    frame_differences: bool = False  # show F how each frame differs from the last, and the newest frame

    eval_episodes: NonNegativeInt = 50  # episodes in each test environment (Sec. III-A); 0 skips evaluation
    eval_every: NonNegativeInt = 0  # agent steps between brief evaluations during training; 0 for none
    video_dir: str | None = None  # a background clip, or a folder of them; adds `video` and `video_hard`
    capture_video: bool = False  # save the first episode of each test environment in the run folder
    eval: str | None = None  # evaluate the agent in this run folder, without training
    resume: str | None = None  # go on with the run in this folder, with its saved settings
    run_dir: str | None = None  # where to write the run; by default runs/{env}__{exp_name}__{seed}__{time}
    exp_name: str = "mssa_sac"  # the experiment's name
    checkpoint_seconds: PositiveFloat = 120  # time between checkpoints
    track: bool = False  # mirror TensorBoard to Weights & Biases
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    accelerate: bool = True  # channels-last, bf16 and, on a GPU, CUDA graphs; switch off to debug in plain fp32

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def with_preset(cls, given: Any, validate: Any) -> "Args":
        return settle(given, validate)

    @property
    def lambdas(self) -> dict[str, float]:
        """λ of each task that is switched on."""
        every = {"rotation": self.lambda_rot, "inverse": self.lambda_inv, "curl": self.lambda_curl}
        return {task: weight for task, weight in every.items() if weight}

    @property
    def has_student(self) -> bool:
        return bool(self.color_std or self.texture_prob)


STACK, LATENT = 3, 100  # frames in an observation (Table I); Z (PAD)
LOG_STD_MIN, LOG_STD_MAX = -10, 2  # PAD


# ---------------------------------------- Environment, replay, augmentation ----------------------------------------


def action_repeat(args: Args) -> int:
    by_domain = {"finger": 2, "cartpole": 8} | ({"walker": 3} if args.preset == "quick" else {})
    return args.action_repeat or (1 if is_gymnasium(args.env) else by_domain.get(args.env.split("-")[0], 4))


class PixelEnv:
    """A dm_control task seen through its camera. Frames are uint8 [3, H, W], and actions lie in [-1, 1]."""

    terminated = truncated = False  # the suite has a time limit of 1,000 simulator steps, and no terminals

    def __init__(self, args: Args, zoom: int = 1) -> None:
        choose_renderer()  # before dm_control is imported
        from dm_control import mujoco, suite

        domain, task = args.env.split("-")
        self.args, self.sim, self.horizon = args, suite.load(domain, task), math.ceil(1000 / action_repeat(args))
        self.physics, bounds = self.sim.physics, self.sim.action_spec()
        self.low, self.high, self.num_actions = bounds.minimum, bounds.maximum, bounds.shape[0]
        size = fit_renderer(self.physics.model, args, zoom)
        self.camera = mujoco.Camera(self.physics, size, size, camera_id=2 if domain == "quadruped" else 0)

    def reset(self, episode: int, evaluation: bool = False) -> Tensor:
        """An episode depends on its number and its actions alone, so a resumed run can play it again."""
        self.sim.task.random.seed([self.args.seed, episode, int(evaluation)])
        self.truncated = self.sim.reset().last()
        return self.render()

    def step(self, action: Tensor) -> tuple[Tensor, float]:
        check(action.isfinite().all(), f"the agent diverged: its action is not finite, {action.tolist()}")
        control, rewards = self.low + (action.numpy() + 1) / 2 * (self.high - self.low), list[float]()
        while len(rewards) < action_repeat(self.args) and not (self.terminated or self.truncated):
            rewards.append(self.simulate(control))
        self.repeated = len(rewards)
        return self.render(), sum(rewards)

    def simulate(self, control: np.ndarray) -> float:
        try:
            timestep = self.sim.step(control)
        except RuntimeError as error:  # dm_control's PhysicsError
            fail(f"the physics diverged: {error}")
        self.truncated = timestep.last()
        return float(timestep.reward)

    def render(self) -> Tensor:
        return torch.from_numpy(self.camera.render().transpose(2, 0, 1).copy())

    def close(self) -> None:
        self.physics.free()


class Row(NamedTuple):
    """A frame, with what led to it. An episode's last frame has a row too, and the next episode's first follows."""

    frame: Any  # [3, H, W], uint8
    action: Any = 0.0  # [A]
    reward: Any = 0.0
    terminal: Any = False  # the episode ended here, and not by a time limit
    age: Any = 0  # steps since the episode began; at 0, no action led here


class Batch(NamedTuple):
    obs: Tensor  # [B, C, H, W], uint8
    action: Tensor  # [B, A]
    reward: Tensor  # [B]
    discount: Tensor  # [B], γ, or 0 into a terminal. A time limit is not a terminal
    next_obs: Tensor  # [B, C, H, W]


class Replay:
    """A ring of rows, which holds each frame once. Its counters are tensors, so that a CUDA graph sees them grow."""

    def __init__(self, args: Args, num_actions: int, horizon: int, device: torch.device) -> None:
        self.args, self.device, self.rows = args, device, 0  # rows ever written
        self.size = size = args.buffer_size + args.buffer_size // horizon + STACK + 2
        with device:
            frames = torch.empty(size, 3, args.render_size, args.render_size, dtype=torch.uint8)
            zeros = torch.zeros(size)
            self.ring = Row(frames, torch.zeros(size, num_actions), zeros, zeros.bool(), zeros.long())
            self.outcomes = zeros.long()  # the rows that an action led to, the newest at `steps`
            self.last, self.steps, self.stored = (torch.zeros(1, dtype=torch.long) for _ in range(3))

    def add(self, row: Row) -> None:
        here, oldest = self.rows % self.size, (self.rows + STACK) % self.size
        self.stored += int(row.age > 0) - self.ring.age[oldest].sign()
        self.ring.age[oldest] = 0  # its transition's first frame is about to be overwritten
        for column, value in zip(self.ring, row, strict=True):
            column[here] = value
        self.last.fill_(here)
        self.rows += 1
        if row.age:
            self.steps += 1
            self.outcomes[self.steps % self.size] = self.last

    def stack(self, row: Tensor, age: Tensor) -> Tensor:
        """The observation at each row, in which an episode's first frame stands in for earlier ones. [B, C, H, W]"""
        rows = row[:, None] - torch.arange(STACK - 1, -1, -1, device=self.device).minimum(age[:, None])
        return self.ring.frame.index_select(0, rows.flatten() % self.size).unflatten(0, rows.shape).flatten(1, 2)

    def newest(self) -> Tensor:
        return self.stack(self.last, self.ring.age[self.last])  # [1, C, H, W]

    def sample(self) -> Batch:
        """With `n_step` above 1, up to n steps pass for one: their rewards are summed, and γ becomes γ^n."""
        args, ring, ahead = self.args, self.ring, torch.arange(self.args.n_step, device=self.device)
        back = torch.randint(2**62, (args.batch_size,), device=self.device) % self.stored.clamp(max=args.buffer_size)
        first = self.outcomes[(self.steps - back) % self.size]
        rows = (first[:, None] + ahead) % self.size  # [B, n]
        going = ring.age[rows].sign().cumprod(1)  # 1 as far as the episode's end, or the newest row
        reward, n = (ring.reward[rows] * args.gamma**ahead * going).sum(1), going.sum(1)
        last = (first + n - 1) % self.size
        obs, next_obs = self.stack(first - 1, ring.age[first] - 1), self.stack(last, ring.age[last])
        return Batch(obs, ring.action[first], reward, args.gamma**n * ~ring.terminal[last], next_obs)


def random_crop(obs: Tensor, size: int) -> Tensor:
    """One window for all the frames of a stack. [B, C, H, W] -> [B, C, size, size]"""
    (count, channels, side, _), arange = obs.shape, partial(torch.arange, device=obs.device)
    top, left = torch.randint(side - size + 1, (2, count, 1, 1), device=obs.device)
    lines = arange(count * channels).view(count, channels, 1) * side + top + arange(size)  # [B, C, size]
    runs = obs.flatten().unfold(0, size, 1)  # a view of every run of `size` pixels, which are quick to copy whole
    return runs.index_select(0, (lines * side + left).flatten()).view(count, channels, size, size)


def center_crop(obs: Tensor, size: int) -> Tensor:
    margin = (obs.shape[-1] - size) // 2
    return obs[..., margin : margin + size, margin : margin + size]


def random_grayscale(obs: Tensor, prob: float) -> Tensor:
    """With probability `prob`, turn all the frames of a stack gray. [B, C, H, W] -> the same"""
    frames = obs.unflatten(1, (-1, 3))  # [B, STACK, 3, H, W]
    red, green, blue = frames.split(1, dim=2)
    gray = (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_().to(obs.dtype)
    chosen = torch.rand(len(obs), 1, 1, 1, 1, device=obs.device) < prob
    return (frames * ~chosen + gray * chosen).flatten(1, 2)  # `where` is slower


def augment(obs: Tensor, args: Args) -> Tensor:
    """Sec. II-A: random across the batch, consistent within a stack."""
    obs = random_crop(obs, args.crop_size)
    return random_grayscale(obs, args.gray_prob) if args.gray_prob else obs


def rotate(obs: Tensor) -> tuple[Tensor, Tensor]:
    """Rot of Eq. 1, and its labels. A batch is in random order, so each quarter of it takes one of the angles."""
    quarters = obs.tensor_split(4)
    labels = [torch.full((len(quarter),), turns, device=obs.device) for turns, quarter in enumerate(quarters)]
    return torch.cat([quarter.rot90(turns, (2, 3)) for turns, quarter in enumerate(quarters)]), torch.cat(labels)


# ----------------------------------------------------- Networks -----------------------------------------------------


class Trunk(nn.Sequential):
    """Layers that hold nearly all the arithmetic, and that `accelerate` may run in bf16."""

    dtype = torch.float32

    def forward(self, x: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return super().forward(x)
        with torch.autocast(x.device.type, self.dtype, cache_enabled=False):
            return super().forward(x)


def convolutions(args: Args, layers: range) -> Trunk:
    """Some of the 3x3 convolutions, each with its ReLU."""
    strides = [2 if layer < args.strided_layers else 1 for layer in range(args.conv_layers)]
    widths = [3 * STACK] + [max(1, args.filters >> strides[layer + 1 :].count(2)) for layer in range(args.conv_layers)]
    convs = [nn.Conv2d(widths[layer], widths[layer + 1], 3, strides[layer]) for layer in layers]
    return Trunk(*(module for conv in convs for module in (conv, nn.ReLU(inplace=True))))


def feature_side(args: Args) -> int:
    """Side of the last feature map: 21 at the paper's size."""
    return ((args.crop_size + 1) >> args.strided_layers) - 1 - 2 * (args.conv_layers - args.strided_layers)


class Extractor(nn.Module):
    """F: pixels in [0, 255], [B, C, H, W] -> the features that all tasks share, [B, 32, 27, 27]."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.convs = args, convolutions(args, range(args.shared_layers))

    def forward(self, obs: Tensor) -> Tensor:
        pixels = obs.to(self.convs.dtype, copy=True).sub_(255 * self.args.pixel_mean)
        if not self.args.frame_differences:
            return self.convs(pixels.div_(255))
        pixels[:, :-3] = pixels[:, 3:] - pixels[:, :-3]  # small numbers, so all is scaled by half as much
        return self.convs(pixels.div_(127.5))


class Projection(nn.Module):
    """The last feature map, [B, 32, 21, 21] -> a latent, [B, Z]."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.linear = Trunk(nn.Linear(args.filters * feature_side(args) ** 2, LATENT))
        self.norm = nn.LayerNorm(LATENT)

    def forward(self, features: Tensor) -> Tensor:
        flat = features.permute(0, 2, 3, 1).flatten(1)  # in the order that costs no copy when channels are last
        return self.norm(self.linear(flat).float()).tanh()


class Head(nn.Module):
    """Two hidden layers over the concatenated inputs. The output is fp32: Q-values need more than three digits."""

    def __init__(self, inputs: int, width: int, outputs: int, layer_norm: bool = False) -> None:
        super().__init__()
        norm = [nn.LayerNorm(width)] if layer_norm else []
        self.hidden = Trunk(nn.Linear(inputs, width), *norm, nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.out = nn.Linear(width, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.out(self.hidden(torch.cat(inputs, dim=1)).float())


class Encoder(nn.Module):
    """Pixels -> the critics' latent: F, P's convolutions and a projection."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.shared = Extractor(args)
        self.convs = convolutions(args, range(args.shared_layers, args.conv_layers))
        self.projection = Projection(args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.projection(self.convs(self.shared(obs)))


class Critics(nn.Module):
    """Q_ψ1 and Q_ψ2: latent and action -> [2, B]."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(Head(LATENT + num_actions, args.hidden_size, 1, args.layer_norm) for _ in range(2))

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        return torch.stack([head(latent, action).squeeze(1) for head in self.heads])


class Actor(nn.Module):
    """π_φ, a Gaussian squashed by tanh: P's feature map -> an action [B, A] and its log π [B]."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.projection = Projection(args)
        self.head = Head(LATENT, args.hidden_size, 2 * num_actions, args.layer_norm)

    def forward(self, features: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        mean, log_std = self.head(self.projection(features)).chunk(2, dim=1)
        log_std = LOG_STD_MIN + 0.5 * (LOG_STD_MAX - LOG_STD_MIN) * (log_std.tanh() + 1)
        noise = torch.randn_like(mean) if explore else torch.zeros_like(mean)
        u = mean + noise * log_std.exp()
        log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh²u), without cancellation
        return u.tanh(), (log_gaussian - log_slope).sum(1)


class Agent(nn.Module):
    """Fig. 1. Every part exists whichever tasks are on, so that ablations start from the same weights.

    F: encoder.shared ─┬─ encoder.convs ─┬─ encoder.projection ─┬─ critics         P
                       │                 │                      └─ curl_weight     W
                       │                 └─ actor                                  P
                       └─ task_branch ─┬─ rotation_head                            R
                                       └─ inverse_head                             D
    """

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args = args
        self.encoder = Encoder(args)
        self.critics = Critics(args, num_actions)
        self.actor = Actor(args, num_actions)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.initial_alpha)))
        own_convs = convolutions(args, range(args.shared_layers, args.conv_layers))
        self.task_branch = nn.Sequential(own_convs, Projection(args))
        self.rotation_head = Head(LATENT, args.hidden_size, 4)
        self.inverse_head = Head(2 * LATENT, args.hidden_size, num_actions)
        self.curl_weight = nn.Parameter(torch.rand(LATENT, LATENT))
        self.apply(partial(initialize, delta=args.conv_init == "delta"))
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)  # also CURL's key encoder
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)

    @cached_property
    def beyond_encoder(self) -> list[Tensor]:
        return [p for name, p in self.named_parameters() if p.requires_grad and not name.startswith("encoder.")]

    @torch.no_grad()
    def act(self, obs: Tensor, explore: bool = False) -> Tensor:
        """Whole stacks [B, C, H, W] -> actions [B, A], the mean ones unless exploring. No auxiliary task runs here."""
        obs = center_crop(obs, self.args.crop_size).to(self.log_alpha.device)
        return self.actor(self.encoder.convs(self.encoder.shared(obs)), explore)[0]


@torch.no_grad()
def initialize(layer: nn.Module, delta: bool) -> None:
    """Orthogonal weights and no bias. A delta-orthogonal kernel is zero but for its centre."""
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
    elif isinstance(layer, nn.Conv2d):
        nn.init.orthogonal_(layer.weight.zero_()[:, :, 1, 1] if delta else layer.weight, gain=math.sqrt(2))
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        layer.bias.zero_()


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target <- (1 - τ) target + τ online"""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


# ---------------------------------------------- Losses, and the update ----------------------------------------------


def rotation_loss(logits: Tensor, turns: Tensor) -> Tensor:
    """L_r, Eqs. 1 and 2. logits [B, 4]; turns [B], the true number of quarter turns."""
    return F.cross_entropy(logits, turns)


def inverse_dynamics_loss(predicted: Tensor, action: Tensor) -> Tensor:
    """L_d, Eq. 3. predicted and action [B, A]."""
    return 0.5 * (action - predicted).square().sum(1).mean()


def curl_loss(query: Tensor, key: Tensor, weight: Tensor) -> Tensor:
    """L_c, Eq. 4. query and key [B, Z], row i of each a view of stack i; weight [Z, Z]."""
    logits = query @ weight @ key.detach().T  # [B, B], the positive pairs on the diagonal
    return F.cross_entropy(logits, torch.arange(len(query), device=query.device))


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    """r + γT, Eqs. 6 and 7, which are printed without the γ of Eq. 5. next_q [2, B]; the others [B]."""
    return reward + discount * (next_q.amin(0) - alpha * next_log_prob)


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """L_Q, Eq. 6, summed over the two critics. q [2, B]; target [B]."""
    return 0.5 * (q - target.detach()).square().mean(1).sum()


def actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """L_π, Eq. 8. q [2, B] and log_prob [B], of actions sampled from the policy."""
    return (alpha.detach() * log_prob - q.amin(0)).mean()


def temperature_loss(alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """SAC's own loss for the α of Eq. 5, which grows while the entropy is under its target. log_prob [B]."""
    return alpha * (-log_prob.detach().mean() - target_entropy)


def compute_losses(agent: Agent, batch: Batch, critics_only: bool = False) -> dict[str, Tensor]:
    """Every loss of Eq. 9, unweighted. They share one pass over o_t and one over o_{t+1}."""
    args, encoder, alpha = agent.args, agent.encoder, agent.log_alpha.exp()
    obs, next_obs = augment(batch.obs, args), augment(batch.next_obs, args)
    shared, next_shared = encoder.shared(obs), encoder.shared(next_obs)  # F(o_t), F(o_{t+1})
    features = encoder.convs(shared)
    latent = encoder.projection(features)

    with torch.no_grad():
        next_action, next_log_prob = agent.actor(encoder.convs(next_shared), explore=True)
        next_q = agent.target_critics(agent.target_encoder(next_obs), next_action)
        target = soft_target(batch.reward, batch.discount, next_q, next_log_prob, alpha)
    losses = {"critic": critic_loss(agent.critics(latent, batch.action), target)}
    if critics_only:
        return losses

    action, log_prob = agent.actor(features.detach(), explore=True)  # like PAD, keep L_π from P's convolutions too
    losses["actor"] = actor_loss(agent.critics(latent.detach(), action), log_prob, alpha)
    losses["temperature"] = temperature_loss(alpha, log_prob, target_entropy=-action.shape[1])
    if "rotation" in args.lambdas:
        rotated, turns = rotate(obs)
        losses["rotation"] = rotation_loss(agent.rotation_head(agent.task_branch(encoder.shared(rotated))), turns)
    if "inverse" in args.lambdas:
        predicted = agent.inverse_head(agent.task_branch(shared), agent.task_branch(next_shared))
        losses["inverse"] = inverse_dynamics_loss(predicted, batch.action)
    if "curl" in args.lambdas:  # F's output is too large for W, so like PAD we compare the critics' latents
        losses["curl"] = curl_loss(latent, agent.target_encoder(augment(batch.obs, args)), agent.curl_weight)
    return losses


def descend(loss: Any, on: Iterable[Tensor]) -> None:
    """Add ∇loss to these weights' gradients, and to no others."""
    loss.backward(inputs=list(on), retain_graph=True)


def update(agent: Agent, adams: dict[str, torch.optim.Adam], batch: Batch, critics_only: bool) -> dict[str, Tensor]:
    """One step on Eq. 9. Every gradient is taken before any weight moves, so that the losses can share passes."""
    args, encoder, losses = agent.args, list(agent.encoder.parameters()), compute_losses(agent, batch, critics_only)
    tasks = {name: loss for name, loss in losses.items() if name not in ("critic", "actor", "temperature")}
    terms: list[Any] = [losses["critic"]]
    if tasks and args.lambda_mode == "joint":
        terms.append(sum(args.lambdas[task] * loss for task, loss in tasks.items()))

    adams["agent"].zero_grad()
    for loss in terms if agent.encoder.convs.dtype == torch.bfloat16 else [sum(terms)]:  # bf16 would round Σ λ·L away
        descend(loss, on=[*encoder, *agent.critics.parameters()])  # F: L_Q + Σ λ·L, and P: L_Q
    if not critics_only:  # P: L_π, which passes through the critics but must not train them
        descend(losses["actor"] + losses["temperature"], on=[*agent.actor.parameters(), agent.log_alpha])
    if tasks:  # R: L_r, D: L_d, W: L_c
        descend(sum(tasks.values()), on=agent.beyond_encoder)
    gradient = partial(torch.autograd.grad, inputs=encoder, retain_graph=True, allow_unused=True)
    set_aside = {task: gradient(loss) for task, loss in tasks.items() if args.lambda_mode == "separate"}

    adams["agent"].step()
    for task, gradients in set_aside.items():  # PAD's reading: the task's own Adam moves F, with a step size of λ
        for weight, task_gradient in zip(encoder, gradients, strict=True):
            weight.grad = task_gradient if task_gradient is None else torch.empty_like(weight).copy_(task_gradient)
        adams[task].step()
    if not critics_only:
        follow(agent.target_encoder, agent.encoder, args.encoder_tau)
        follow(agent.target_critics, agent.critics, args.tau)
    return {name: loss.detach() for name, loss in losses.items()}


# ----------------------------------------------------- Training ------------------------------------------------------


class Learner:
    """The agent with its replay and its optimisers."""

    def __init__(self, args: Args, num_actions: int, horizon: int, device: torch.device) -> None:
        torch.manual_seed(args.seed)
        kind, step = (RobustAgent, robust_update) if args.has_student else (Agent, update)
        self.agent = agent = kind(args, num_actions).to(device)
        self.replay = replay = Replay(args, num_actions, horizon, device)
        fast = accelerate(agent)  # it wraps a function, and changes nothing that the function computes

        adam = partial(torch.optim.Adam, fused=args.accelerate, capturable=args.accelerate and device.type == "cuda")
        weights: Any = {"params": [p for p in agent.parameters() if p.requires_grad and p is not agent.log_alpha]}
        temperature = {"params": [agent.log_alpha], "lr": args.alpha_learning_rate, "betas": (0.5, 0.999)}
        self.adams = adams = {"agent": adam([weights, temperature], lr=args.learning_rate)}
        if args.lambda_mode == "separate":
            adams |= {task: adam(agent.encoder.parameters(), lr=rate) for task, rate in args.lambdas.items()}

        self.act = fast(lambda: agent.act(replay.newest(), explore=True)[0])
        self.update_critics = fast(lambda: step(agent, adams, replay.sample(), critics_only=True))
        self.update_all = fast(lambda: step(agent, adams, replay.sample(), critics_only=False))
        self.updates = 0

    def update(self) -> dict[str, Tensor]:
        self.updates += 1
        return self.update_critics() if (self.updates - 1) % self.agent.args.update_frequency else self.update_all()


def train(args: Args, env: Any, folder: Path | str, machine: dict[str, str] | None = None) -> None:
    """Act, update, store. Any `env` will do that has `num_actions`, `horizon`, `reset` and `step`: see `CheckedEnv`."""
    env = CheckedEnv(env, args := check_settings(args))
    learner = Learner(args, env.num_actions, env.horizon, find_device(args.device))
    replay, losses = learner.replay, dict[str, float]()

    with open_run(args, Path(folder), learner, machine or {}) as run:  # on --resume, it restores all of the above
        first_frame = env.reset(episode=len(run.curve))
        if run.step == replay.rows == 0:
            replay.add(Row(first_frame))
        episode_return = sum(env.step(action)[1] for action in run.actions)  # a resumed episode is played again

        while run.goes_on():  # until the last step, or a signal; it also saves now and then
            if run.step == args.learning_starts and learner.updates < args.first_updates:  # a burst of updates
                losses |= finite(learner.update())
                continue
            learning = run.step >= args.learning_starts
            action = learner.act().cpu() if learning else 2 * torch.rand(env.num_actions) - 1
            pending = learner.update() if learning else {}
            frame, reward = env.step(action)  # a GPU works on the update meanwhile
            losses |= finite(pending)
            run.actions.append(action)
            replay.add(Row(frame, action, reward, env.terminated, age=len(run.actions)))
            run.step, run.sim_steps = run.step + 1, run.sim_steps + env.repeated
            episode_return += reward

            if env.terminated or env.truncated:
                run.log_episode(episode_return, losses)
                replay.add(Row(env.reset(episode=len(run.curve))))
                episode_return, run.actions = 0.0, []
            if args.eval_every and run.step % args.eval_every == 0:
                run.log_evaluation()


# ---------------------------------------------------- Evaluation -----------------------------------------------------

TEXTURES = """<mujoco><asset>
  <texture name="skybox" type="skybox" builtin="gradient" rgb1="{sky}" rgb2="{nadir}" mark="random" markrgb="{stars}"
           width="800" height="800"/>
  <texture name="grid" type="2d" builtin="checker" rgb1="{floor}" rgb2="{floor2}" mark="edge" markrgb="{edges}"
           width="300" height="300"/>
</asset></mujoco>"""  # the suite's own two textures, with their colours left open
FLOOR, BODY, SKY, GREEN = (0.1, 0.2, 0.3), (0.7, 0.5, 0.3), (0.4, 0.6, 0.8), (0.2, 0.8, 0.2)
PALETTES = {  # 100 fixed (floor, body, sky) triples for each test environment
    mode: np.random.RandomState(seed).normal([FLOOR, BODY, SKY], std, (100, 3, 3)).clip(0, 1)
    for seed, (mode, std) in enumerate({"color_easy": 0.1, "color_hard": 0.2}.items())
}
GREEN_SCREENS = {"video": "sky nadir stars", "video_hard": "sky nadir stars floor floor2 edges"}


def is_green(frame: Tensor) -> Tensor:
    """PAD's chroma key: hue 100° to 185°, saturation from 80 and value from 70, of 255. [3, H, W] -> [H, W]"""
    red, green, blue = rgb = frame.int()
    value = rgb.amax(0)
    chroma = value - rgb.amin(0)
    hue = torch.where(green >= blue, 120 + 60 * (blue - red) / chroma, 240 + 60 * (red - green) / chroma)
    return (red < value) & (hue >= 100) & (hue <= 185) & (255 * chroma >= 80 * value) & (value >= 70)


class TestEnv(PixelEnv):
    """The task as it is in `train`, recoloured in `color_easy` and `color_hard`, or before a video (Fig. 6)."""

    def __init__(self, args: Args, mode: str) -> None:
        # Green bleeds into edges. So key at no less than the paper's 100 pixels, and shrink the picture afterwards.
        self.mode, self.zoom = mode, math.ceil(100 / args.render_size) if mode in GREEN_SCREENS else 1
        super().__init__(args, self.zoom)
        if mode in GREEN_SCREENS:
            self.paint(**dict.fromkeys(GREEN_SCREENS[mode].split(), GREEN))
            self.background = itertools.cycle(torch.zeros(1, 3, args.render_size, args.render_size, dtype=torch.uint8))
            self.covered = bool((super().reset(0) == 0).float().mean() > 0.5)  # the clip fills most of the picture

    def reset(self, episode: int, evaluation: bool = True) -> Tensor:
        args = self.args
        if self.mode in PALETTES:
            self.paint(*np.random.default_rng([args.seed, episode, int(evaluation)]).choice(PALETTES[self.mode]))
        if self.mode in GREEN_SCREENS:
            clips = find_clips(args.video_dir)
            clip = load_clip(clips[episode % len(clips)], self.horizon + 1, args.render_size, self.zoom)
            self.background = itertools.cycle(clip)
        return super().reset(episode, evaluation)

    def render(self) -> Tensor:
        frame = super().render()
        if self.mode not in GREEN_SCREENS:
            return frame
        background = F.interpolate(next(self.background)[None], scale_factor=self.zoom)[0]
        return shrink(torch.where(is_green(frame), background, frame), self.args.render_size)

    def paint(self, floor: Any = FLOOR, body: Any = BODY, sky: Any = SKY, **others: Any) -> None:
        """Recolour the scene in place, which leaves the physics untouched."""
        import mujoco

        colors = dict(floor=floor, floor2=np.add(floor, 0.1), edges=(0.2, 0.3, 0.4), sky=sky, nadir=0, stars=1) | others
        text = {name: " ".join(map(str, np.broadcast_to(rgb, 3))) for name, rgb in colors.items()}
        painted, model = mujoco.MjModel.from_xml_string(TEXTURES.format(**text)), self.physics.model.ptr
        model.material("self").rgba[:3] = body
        with self.physics.contexts.gl.make_current() as gl:
            for name in ("skybox", "grid"):
                model.texture(name).data[:] = painted.texture(name).data
                gl.call(mujoco.mjr_uploadTexture, model, self.physics.contexts.mujoco.ptr, model.texture(name).id)


Policy = Callable[[Tensor], Tensor]  # stacks [B, C, H, W] -> actions [B, A]


def play(env: PixelEnv, policy: Policy, episode: int) -> tuple[list[float], list[Tensor]]:
    """An episode's rewards, and its frames."""
    rewards, frames = [], [env.reset(episode, evaluation=True)]
    stack = frames[0].repeat(STACK, 1, 1)
    while not (env.terminated or env.truncated):
        frame, reward = env.step(policy(stack[None])[0].cpu())
        stack = torch.cat([stack[3:], frame])
        rewards.append(reward)
        frames.append(frame)
    return rewards, frames


def score(args: Args, mode: str, new_policy: Callable[[], Policy], film: Path | None = None) -> dict[str, Any]:
    """Sec. III-A: the returns of `eval_episodes` episodes in one test environment, each under a new policy."""
    returns = []
    with closing(make_env(args, mode)) as env:
        for episode in progress_bar(range(args.eval_episodes), desc=mode, unit="episode", leave=False, delay=1):
            rewards, frames = play(env, new_policy(), episode)
            returns.append(sum(rewards))
            if film and episode == 0:
                write_clip(film, frames)
    clips = describe_clips(args) if mode in GREEN_SCREENS else {}
    return {"mean": float(np.mean(returns)), "std": float(np.std(returns)), "returns": returns} | clips


# ================================================ The paper ends here ================================================
# ------------------------------- --robust: a student that ignores colours and backdrops ------------------------------


def random_colors(pixels: Tensor, std: float) -> Tensor:
    """A random affine map of colours about their mean, one for each stack. Floats in [0, 255], [B, STACK, 3, H·W]."""
    randn, mean = partial(torch.randn, device=pixels.device), pixels.mean((1, 3), keepdim=True)
    matrix = torch.eye(3, device=pixels.device) + std * randn(len(pixels), 1, 3, 3)
    shift = 75 * std * randn(len(pixels), 1, 3, 1)  # in levels of 255
    return matrix @ (pixels - mean) + (mean + shift)


def random_texture(count: int, size: int, device: torch.device) -> Tensor:
    """Noise at five scales, each of a random strength, that shakes by up to two pixels from frame to frame."""
    rand = partial(torch.rand, device=device)
    texture = rand(count, 3, 1, 1) / 2 + rand(count, 1, 1, 1) - 0.25  # a flat colour, from black to white
    for side in (2, 4, 8, 16, 32):
        noise = rand(count, 3, side, side) / 2 + rand(count, 1, side, side) - 0.75  # colour and brightness, of mean 0
        texture = F.interpolate(texture, side, mode="bilinear") + rand(count, 1, 1, 1) ** 2 * noise
    frames = F.interpolate(255 * texture, size + 2, mode="bilinear").repeat_interleave(STACK, dim=0)
    return random_crop(frames, size).reshape(count, STACK, 3, -1)


def distort(obs: Tensor, args: Args) -> Tensor:
    """The same motion in other colours, before another backdrop. [B, C, H, W] -> the same"""
    pixels = obs.reshape(len(obs), STACK, 3, -1).float()
    distance = (pixels - pixels.mean((1, 3), keepdim=True)).abs_().amax(2, keepdim=True)  # [B, STACK, 1, H·W]
    pixels = random_colors(pixels, args.color_std)
    tolerance, textured, opacity = torch.rand(3, len(obs), 1, 1, 1, device=obs.device)
    backdrop = distance < 64 * tolerance  # it fills most of a frame, so it lies near the mean colour
    cover = backdrop * ((textured < args.texture_prob) * (2 * opacity).clamp(max=1))  # opaque half of the time
    pixels.lerp_(random_texture(len(obs), obs.shape[-1], obs.device), cover)
    return pixels.clamp_(0, 255).round_().to(obs.dtype).view(obs.shape)


class RobustAgent(Agent):
    """MSSA, and a second policy of the same shape. An average of its recent weights plays the tests."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__(args, num_actions)
        self.student = copy.deepcopy(nn.Sequential(self.encoder.shared, self.encoder.convs, self.actor))
        self.average_student = copy.deepcopy(self.student).requires_grad_(False)

    def act(self, obs: Tensor, explore: bool = False) -> Tensor:
        if explore:
            return super().act(obs, explore)
        return self.average_student(center_crop(obs, self.args.crop_size).to(self.log_alpha.device))[0]


def student_loss(agent: RobustAgent, batch: Batch) -> Tensor:
    """After SECANT: from a distorted view, do what the actor does from the clean one."""
    obs = random_crop(batch.obs[: len(batch.obs) // 2], agent.args.crop_size)  # half of the batch, to bound the cost
    clean, others = obs.tensor_split([len(obs) // 4])
    action, _ = agent.student(torch.cat([clean, distort(others, agent.args)]))
    return F.mse_loss(action, Agent.act(agent, obs))


def robust_update(agent: Any, adams: dict[str, Any], batch: Batch, critics_only: bool) -> dict[str, Tensor]:
    losses = update(agent, adams, batch, critics_only)
    with torch.random.fork_rng(devices=[]):  # so that on a CPU the teacher learns just as it does without a student
        loss = student_loss(agent, batch)
    adams["agent"].zero_grad()
    loss.backward()
    adams["agent"].step()
    if not critics_only:
        follow(agent.average_student, agent.student, agent.args.tau)
    return losses | {"student": loss.detach()}


# ------------------------------------------------ Other environments -------------------------------------------------


class GymnasiumEnv(PixelEnv):
    """A Gymnasium task with bounded continuous actions, seen through its `render`."""

    def __init__(self, args: Args) -> None:
        import gymnasium as gym

        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a display
        try:
            import_module(module) if (module := args.env.rpartition(":")[0]) else None  # it registers the id
            spec = gym.spec(args.env.rpartition(":")[2])
            self.is_mujoco = "mujoco" in str(spec.entry_point) and bool(choose_renderer())
            options: Any = {"width": args.render_size, "height": args.render_size} if self.is_mujoco else {}
            self.args, limit = args, spec.max_episode_steps or 1000
            self.sim = gym.make(spec.id, limit, render_mode="rgb_array", **options)
        except (gym.error.Error, ImportError, TypeError) as error:
            fail(f"--env {args.env}: {error}")
        space = self.sim.action_space
        check(isinstance(space, gym.spaces.Box) and space.is_bounded(), f"--env {args.env}: {space} is no bounded Box")
        check("rgb_array" in self.sim.metadata["render_modes"], f"--env {args.env} cannot render an `rgb_array`")
        self.low, self.high = space.low.ravel(), space.high.ravel()
        self.num_actions, self.horizon = len(self.low), math.ceil(limit / action_repeat(args))
        if self.is_mujoco:
            fit_renderer(self.sim.unwrapped.model, args)

    def reset(self, episode: int, evaluation: bool = False) -> Tensor:
        self.sim.reset(seed=int(np.random.default_rng([self.args.seed, episode, int(evaluation)]).integers(2**31)))
        self.terminated = self.truncated = False
        return self.render()

    def simulate(self, control: np.ndarray) -> float:
        space = self.sim.action_space
        action = control.clip(self.low, self.high).astype(space.dtype).reshape(space.shape)
        _, reward, self.terminated, self.truncated, _ = self.sim.step(action)
        return float(reward)

    def render(self) -> Tensor:
        if self.is_mujoco and (viewer := self.sim.unwrapped.mujoco_renderer.viewer):
            viewer.make_context_current()  # Gymnasium does not, and would draw black after a test environment closed
        return shrink(as_frame(self.sim.render()), self.args.render_size)

    def close(self) -> None:
        if self.is_mujoco:
            self.reset(0)  # for its context, without which closing would free another environment's buffers
        self.sim.close()


class CheckedEnv:
    """What `train` makes of an environment. `reset(episode)` gives a frame, and `step(action)` a frame and a reward.

    An episode lasts `horizon` steps, unless a step sets the attribute `terminated` or `truncated`.
    """

    def __init__(self, env: Any, args: Args) -> None:
        check(isinstance(env, PixelEnv) or not args.eval_every, "--eval-every needs a dm_control or Gymnasium task")
        self.env, self.args, self.num_actions, self.horizon = env, args, int(env.num_actions), int(env.horizon)

    def reset(self, episode: int) -> Tensor:
        self.age = 0
        return as_frame(self.env.reset(episode), self.args.render_size)

    def step(self, action: Tensor) -> tuple[Tensor, float]:
        frame, reward = self.env.step(action.clone())
        self.age, self.repeated = self.age + 1, getattr(self.env, "repeated", self.args.action_repeat or 1)
        self.terminated = bool(getattr(self.env, "terminated", False))
        self.truncated = bool(getattr(self.env, "truncated", False)) or self.age == self.horizon
        return as_frame(frame, self.args.render_size), float(reward)


def as_frame(image: Any, side: int | None = None) -> Tensor:
    """An RGB picture from NumPy or torch, with its channels first or last -> uint8 [3, H, W]"""
    frame = image if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    check(frame.dtype == torch.uint8, f"a frame must be uint8, not {frame.dtype}, whose range could be 0-1 or 0-255")
    check(frame.ndim == 3 and 3 in frame.shape[::2], f"a frame must be [3, H, W] or [H, W, 3], not {[*frame.shape]}")
    frame = frame if len(frame) == 3 else frame.permute(2, 0, 1)
    check(not side or frame.shape[1:] == (side, side), f"a frame is {[*frame.shape]}, but --render-size is {side}")
    return frame


def is_gymnasium(name: str) -> bool:
    return bool(re.search(r":|-v\d+$", name))


def make_env(args: Args, mode: str = "train") -> PixelEnv:
    return GymnasiumEnv(args) if is_gymnasium(args.env) else TestEnv(args, mode)


def find_modes(args: Args) -> list[str]:
    """The test environments that this task has. A video counts as a test only if it fills most of the picture."""
    modes = ["train"] if is_gymnasium(args.env) else ["train", *PALETTES]
    for mode in GREEN_SCREENS if args.video_dir is not None and not is_gymnasium(args.env) else []:
        with closing(TestEnv(args, mode)) as env:
            modes += [mode] if env.covered else []
            for clip in find_clips(args.video_dir)[: args.eval_episodes]:  # a bad one fails now, not in hours
                load_clip(clip, env.horizon + 1, args.render_size, env.zoom)
    check(args.video_dir is None or "video_hard" in modes, f"--video-dir: a clip would hardly show in {args.env}")
    return modes


# --------------------------------------------------- Acceleration ----------------------------------------------------


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def accelerate(agent: Agent) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    """Make the trunks fast, in place, and return a wrapper for whole steps. Weights, outputs and losses stay fp32."""
    device = agent.log_alpha.device
    if not agent.args.accelerate:
        return lambda function: function
    if has_bf16(device) or device.type == "cpu":  # an older GPU is slower with its channels last
        agent.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for extractor in (module for module in agent.modules() if isinstance(module, Extractor)):
            extractor.convs.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    for trunk in (trunks := [module for module in agent.modules() if isinstance(module, Trunk)]):
        trunk.dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, or every large tensor pays its page faults anew
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    if device.type != "cuda":
        return lambda function: function
    compile_convolutions(trunks)
    return cuda_graph


def compile_convolutions(trunks: list[Trunk]) -> None:
    """Compilation fuses each bias and ReLU, and their gradients. Elsewhere it would not repay its time."""
    say("The first updates compile for the GPU, so the bar will stand still for a minute or so.")
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # all trunks share one `forward`
    torch._dynamo.config.suppress_errors = True  # without Triton or a C compiler, warn and run uncompiled
    torch._functorch.config.donated_buffer = False  # `update` goes back through a pass more than once
    for trunk in trunks:
        if any(isinstance(layer, nn.Conv2d) for layer in trunk):
            trunk.compile(dynamic=False)


def cuda_graph(function: Callable[[], Any], warmups: int = 3) -> Callable[[], Any]:
    """Call `function` a few times, then record its kernels once and replay them, on fresh data and random numbers."""
    graph, stream, calls, output = torch.cuda.CUDAGraph(), torch.cuda.Stream(), itertools.count(), None
    warnings.filterwarnings("ignore", ".*capturable=True")  # Adam cannot know that the first calls lead to a graph

    def call() -> Any:
        nonlocal output
        if (count := next(calls)) <= warmups:
            gc.collect()  # freeing an older graph would abort the recording
            torch.cuda.synchronize()
            with torch.cuda.stream(stream) if count < warmups else torch.cuda.graph(graph, stream=stream):
                output = function()
            torch.cuda.synchronize()
        if count >= warmups:
            graph.replay()
        return output

    return call


def fit_renderer(model: Any, args: Args, zoom: int = 1) -> int:
    """Give MuJoCo a buffer of the frame's size, which has the same pixels and less to clear. Returns that size."""
    model.vis.global_.offwidth = model.vis.global_.offheight = zoom * args.render_size
    if args.coarse_render:
        quality = model.vis.quality
        quality.shadowsize, quality.numslices, quality.numstacks, quality.numquads = 256, 8, 4, 1
    return zoom * args.render_size


# ------------------------------------- Plumbing: files, messages, command line -------------------------------------

FORMAT = {"script": "mssa_sac", "format_version": 2}
CLIP_TYPES = ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()
# These say where and how a run is carried out; the others are its settings, which cannot change once it has begun.
FREE_FLAGS = """eval resume run_dir eval_episodes eval_every video_dir capture_video checkpoint_seconds track device
    accelerate""".split()
ROBUST: dict[str, Any] = {"robust": True, "color_std": 0.5, "texture_prob": 0.75}
QUICK: dict[str, Any] = dict(
    total_timesteps=80_000, batch_size=64, learning_starts=500, first_updates=0, learning_rate=5e-4,
    alpha_learning_rate=5e-4, gamma=0.96, n_step=3, tau=0.05, encoder_tau=0.1, render_size=48, crop_size=44,
    coarse_render=True, conv_layers=2, shared_layers=2, strided_layers=2, hidden_size=256, layer_norm=True,
    conv_init="orthogonal", pixel_mean=0.5, frame_differences=True, eval_episodes=10,
)  # fmt: skip
QUICK_STEPS = {"cartpole-balance": 16_000}


def settle(given: Any, validate: Callable[[Any], Args]) -> Args:
    """What `Args(...)` does with its arguments: lay them over their preset, and name any that is out of its range."""
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in (given.kwargs or {}).items()}
    if flags.get("preset") == "quick":
        flags = QUICK | {"total_timesteps": QUICK_STEPS.get(flags.get("env", ""), QUICK["total_timesteps"])} | flags
    try:
        return validate(type(given)(given.args, (ROBUST if flags.get("robust") else {}) | flags))
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        fail(f"{flag(str(error['loc'][0]), error['input'])}: {error['msg'].replace('Input', 'it')}")


PRESETS = {"paper": Args(), "quick": Args(preset="quick")}


class Run:
    """What a run writes while it trains: TensorBoard, `checkpoint.pt`, and in `resume/` all else that resuming needs.

    Each save adds only the replay's new rows. `checkpoint.pt` is replaced last, and names the files that go with it.
    """

    def __init__(self, args: Args, folder: Path, learner: Learner, machine: dict[str, str], stop: list[int]) -> None:
        self.args, self.folder, self.learner, self.machine, self.stop = args, folder, learner, machine, stop
        self.id, self.step, self.sim_steps, self.diagnosed_at = uuid.uuid4().hex, 0, 0, -math.inf
        self.actions: list[Tensor] = []  # of the episode under way
        self.curve: list[tuple[int, float]] = []  # step and return of each episode
        self.chunks: list[tuple[int, int]] = []  # the first and the end row of each replay file
        self.started, self.saved_at = time.monotonic(), -math.inf
        self.restore(load_checkpoint(folder)) if args.resume else check_unused(folder)
        self.bar = progress_bar(initial=self.step, total=args.total_timesteps, unit="step", smoothing=0.02)

    @cached_property
    def writer(self) -> SummaryWriter:
        return open_tensorboard(self.args, self.folder, self.step, self.id)

    def goes_on(self) -> bool:
        goes_on = self.step < self.args.total_timesteps and not self.stop
        if time.monotonic() - self.saved_at > self.args.checkpoint_seconds or not goes_on:
            self.save()
            self.writer.flush()
        if self.step == self.args.learning_starts and self.args.first_updates:
            self.bar.set_postfix_str(f"first updates {self.learner.updates}/{self.args.first_updates}", refresh=False)
        self.bar.update(self.step - self.bar.n)
        return goes_on

    def log_episode(self, episode_return: float, losses: dict[str, float]) -> None:
        self.curve.append((self.step, episode_return))
        self.bar.set_postfix_str(f"return {episode_return:.0f}", refresh=False)
        scalars = {"charts/episodic_return": episode_return, "charts/episodic_length": len(self.actions)}
        scalars["charts/SPS"] = self.step / (time.monotonic() - self.started)
        scalars["losses/alpha"] = self.learner.agent.log_alpha.exp().item()
        if losses and self.learner.updates >= self.diagnosed_at + 1000:  # seldom, since it costs about three updates
            scalars, self.diagnosed_at = scalars | diagnose(self.learner), self.learner.updates
        for tag, value in (scalars | {f"losses/{name}_loss": loss for name, loss in losses.items()}).items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()

    def log_evaluation(self) -> None:
        began, args = time.monotonic(), replace(self.args, eval_episodes=3)
        for mode in itertools.takewhile(lambda _: not self.stop, find_modes(args)):
            self.writer.add_scalar(f"eval/{mode}", score(args, mode, lambda: self.learner.agent.act)["mean"], self.step)
        self.writer.flush()
        self.started += time.monotonic() - began  # `seconds` counts training alone

    def save(self) -> None:
        learner, replay, store = self.learner, self.learner.replay, self.folder / "resume"
        finite(weights := learner.agent.state_dict())
        first = self.chunks[-1][1] if self.chunks else 0
        for start in range(max(first, replay.rows - replay.size), replay.rows, 4096):  # in pieces, to bound memory
            rows = torch.arange(start, min(start + 4096, replay.rows)) % replay.size
            save_tensors(store / f"replay-{start}.pt", [column[rows].cpu() for column in replay.ring])
            self.chunks.append((start, start + len(rows)))
        self.chunks = [(start, end) for start, end in self.chunks if end > replay.rows - replay.size]
        state = {"actions": self.actions, "chunks": self.chunks, "rng": torch.get_rng_state()}
        state["cuda_rng"] = torch.cuda.get_rng_state() if replay.device.type == "cuda" else None
        state["optimizers"] = {name: adam.state_dict()["state"] for name, adam in learner.adams.items()}
        save_tensors(state_file := store / f"state-{self.step}-{learner.updates}.pt", state)
        saved = FORMAT | {key: getattr(self, key) for key in ("id", "step", "sim_steps", "curve", "machine")}
        saved |= {"args": asdict(self.args), "agent": {name: tensor.cpu() for name, tensor in weights.items()}}
        saved |= {"num_actions": replay.ring.action.shape[1], "updates": learner.updates}
        saved |= {"logs": {log.name: log.stat().st_size for log in self.folder.glob("events.out.*.train")}}
        save_checkpoint(self.folder, saved | {"seconds": time.monotonic() - self.started})
        needed = {state_file, *(store / f"replay-{start}.pt" for start, _ in self.chunks)}
        for stale in {*store.glob("state-*"), *store.glob("replay-*")} - needed:
            stale.unlink()
        self.saved_at = time.monotonic()

    def restore(self, saved: dict[str, Any]) -> None:
        check_resumable(self.args, saved)
        learner, replay, store = self.learner, self.learner.replay, self.folder / "resume"
        state = load_tensors(store / f"state-{saved['step']}-{saved['updates']}.pt")
        learner.agent.load_state_dict(load_agent(saved).state_dict())
        for name, adam in learner.adams.items():
            adam.load_state_dict(adam.state_dict() | {"state": state["optimizers"][name]})
            for p, moments in adam.state.items():  # in the weight's own layout, which depends on --accelerate
                moments |= {key: torch.empty_like(p).copy_(moments[key]) for key in ("exp_avg", "exp_avg_sq")}
        self.id, self.step, self.sim_steps = saved.get("id", self.id), saved["step"], saved["sim_steps"]
        self.curve, self.started, learner.updates = saved["curve"], self.started - saved["seconds"], saved["updates"]
        self.actions, self.chunks = state["actions"], state["chunks"]
        for log in self.folder.glob("events.out.*.train") if "logs" in saved else []:  # TensorBoard keeps later points
            os.truncate(log, saved["logs"].get(log.name, 0))
        period = self.curve[0][0] + 1 if self.curve else self.step + 1  # format 1 had one episode length, and no ages
        for replay.rows, _ in self.chunks:
            for fields in zip(*load_tensors(store / f"replay-{replay.rows}.pt"), strict=True):
                replay.add(Row(*fields) if fields[3:] else Row(*fields)._replace(age=replay.rows % period))
        torch.set_rng_state(state["rng"])
        if replay.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"])


@contextmanager
def open_run(args: Args, folder: Path, learner: Learner, machine: dict[str, str]) -> Iterator[Run]:
    with claim(folder := folder.expanduser()), deferred_signals() as stop:
        run = Run(args, folder, learner, {str(key): str(value) for key, value in machine.items()}, stop)
        with run.bar:
            yield run
        run.writer.close()


def diagnose(learner: Learner) -> dict[str, float]:
    """What the tasks do, on a fresh batch: each loss's share of the gradient on F, λ included, and two accuracies."""
    agent, args, device = learner.agent, learner.agent.args, learner.replay.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # training draws the same numbers as before
        losses, norms = compute_losses(agent, batch := learner.replay.sample()), {}
        query, key = augment(batch.obs, args), augment(batch.obs, args)
    for name, weight in ({"critic": 1.0} | args.lambdas).items():
        gradients = torch.autograd.grad(losses[name], list(agent.encoder.shared.parameters()), retain_graph=True)
        norms[name] = float(nn.utils.get_total_norm(gradients)) * (weight if args.lambda_mode == "joint" else 1)
    rotated, turns = rotate(query)
    right = {
        "rotation": agent.rotation_head(agent.task_branch(agent.encoder.shared(rotated))).argmax(1) == turns,
        "curl": (agent.encoder(query) @ agent.curl_weight @ agent.target_encoder(key).T).argmax(1).cpu()
        == torch.arange(len(key)),
    }
    shares = {f"gradient_share/{name}": norm / (sum(norms.values()) or 1) for name, norm in norms.items()}
    return shares | {f"accuracy/{task}": right[task].float().mean().item() for task in right if task in norms}


def evaluate(args: Args, folder: Path, device: torch.device) -> None:
    """Score the saved agent and, under --robust, its teacher. Each score is stored as soon as it is known."""
    with claim(folder):
        agent, path = load_agent(saved := load_checkpoint(folder)).to(device), folder / "results.json"
        policies = {"": agent.act} | ({"teacher/": partial(Agent.act, agent)} if args.has_student else {})
        write_results(path, saved, {})
        modes = find_modes(args) if args.eval_episodes else []
        for (who, policy), mode in itertools.product(policies.items(), modes):
            film = folder / "videos" / f"{who}{mode}.mp4" if args.capture_video else None
            write_results(path, saved, {who + mode: (new := score(args, mode, lambda: policy, film))})  # noqa: B023
            if not args.eval:
                with SummaryWriter(str(folder)) as writer:
                    writer.add_scalar(f"eval/{who}{mode}", new["mean"], saved["step"])
    if "color_easy" in modes and "video" not in modes:
        cause = "this task shows too little sky" if args.video_dir else "add --video-dir CLIPS; `make clips` gets some"
        say(f"`video` was skipped: {cause}.")
    say(f"Results of {saved['step']:,} steps are in {path}")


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


def finite(tensors: dict[str, Tensor]) -> dict[str, float]:
    """The sum of each tensor, on the host. Stops the run if one is not finite."""
    sums = torch.stack([tensor.sum() for tensor in tensors.values()]).tolist() if tensors else []
    for name, value in zip(tensors, sums, strict=True):
        check(math.isfinite(value), f"training diverged: `{name}` is not finite. No checkpoint was replaced.")
    return dict(zip(tensors, sums, strict=True))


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


def save_tensors(path: Path, contents: Any) -> None:
    torch.save(contents, buffer := io.BytesIO())
    write_atomically(path, buffer.getbuffer())


def load_tensors(path: Path) -> Any:
    check(path.is_file(), f"{path} is missing")
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # a foreign file can fail in many ways
        if archive.testzip() is None:  # torch writes checksums, but does not read them
            return torch.load(path, map_location="cpu", weights_only=True)
    fail(f"{path} is damaged, or is not a checkpoint of plain tensors")


def run_folder(path: Path | str) -> Path:
    """A file in a run folder, such as its checkpoint, stands for the folder."""
    return path.parent if (path := Path(path).expanduser()).is_file() else path


def save_checkpoint(folder: Path, saved: dict[str, Any]) -> None:
    """Scores that older weights earned move to `history`, so that none stands beside these."""
    if (results := folder / "results.json").exists():
        write_results(results, load_checkpoint(folder), {})  # format 1 did not say which weights earned a score
    save_tensors(folder / "checkpoint.pt", saved)
    if results.exists():
        write_results(results, saved, {})


def load_checkpoint(folder: Path | str) -> dict[str, Any]:
    saved = load_tensors(path := run_folder(folder) / "checkpoint.pt")
    check(isinstance(saved, dict) and saved.get("script") == FORMAT["script"], f"{path} is not from this script")
    found, defaults = saved["format_version"], asdict(Args())
    check(found <= FORMAT["format_version"], f"{path} has format version {found}: it needs a newer script")
    for name in saved["args"].keys() - defaults.keys():
        fail(f"{path} is from an edited script, with {flag(name, saved['args'][name])}. Open it with that script")
    saved["args"] = defaults | saved["args"]  # a newer flag defaults to what older runs did
    if found == 1 and saved["args"]["preset"] == "quick" and saved["args"]["env"].startswith("walker"):
        saved["args"]["action_repeat"] = saved["args"]["action_repeat"] or 4  # which the preset had then
    return saved


def load_agent(saved: dict[str, Any]) -> Agent:
    args = Args(**saved["args"])
    with torch.device("meta"):  # skips the initialisation
        agent = (RobustAgent if args.has_student else Agent)(args, saved["num_actions"])
    try:
        agent.load_state_dict(saved["agent"], assign=True)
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


def find_clips(folder: Any) -> list[Path]:
    """In natural order: video2 comes before video10."""
    check((folder := Path(folder).expanduser()).exists(), f"--video-dir {folder}: no such folder or clip")
    clips = [p for p in folder.glob("[!.]*") if p.suffix.lower() in CLIP_TYPES and p.is_file()]
    check(clips or folder.is_file(), f"--video-dir {folder} holds no clip ({' '.join(CLIP_TYPES)})")
    return sorted(sorted(clips), key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name)) or [folder]


def describe_clips(args: Args) -> dict[str, Any]:
    """The names of the clips that were played, and a digest of what the folder holds."""
    clips, digest = find_clips(args.video_dir), hashlib.sha256()
    for clip in clips:
        with clip.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return {"clips": [clip.name for clip in clips[: args.eval_episodes]], "clips_id": digest.hexdigest()[:16]}


def shrink(frame: Tensor, side: int) -> Tensor:
    """The mean over each new pixel's area. uint8 [3, H, W] -> [3, side, side]"""
    return frame if frame.shape[1:] == (side, side) else F.adaptive_avg_pool2d(frame.float(), side).round().byte()


def load_clip(path: Path, length: int, size: int, zoom: int) -> Tensor:
    return decode_clip(path.absolute(), path.stat().st_mtime_ns, length, size, zoom)


@cache
def decode_clip(path: Path, modified: int, length: int, size: int, zoom: int) -> Tensor:
    """A clip's first `length` frames, uint8 [T, 3, size, size]. As in PAD, they are resized bilinearly."""

    def resize(frame: av.VideoFrame) -> Tensor:
        pixels = F.interpolate(as_frame(frame.to_ndarray(format="rgb24"))[None], zoom * size, mode="bilinear")[0]
        return shrink(pixels, size).rot90(frame.rotation // 90, (1, 2))

    try:
        with av.open(path) as clip:
            return torch.stack([resize(frame) for frame in itertools.islice(clip.decode(video=0), length)])
    except (av.FFmpegError, IndexError, RuntimeError):
        fail(f"--video-dir: {path} cannot be played")


def write_clip(path: Path, frames: list[Tensor], zoom: int = 4) -> None:
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as clip:
        side = zoom * frames[0].shape[-1]
        stream = clip.add_stream("h264", rate=25, width=side, height=side)
        for frame in frames:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame.permute(1, 2, 0).contiguous().numpy())))
        clip.mux(stream.encode())
    write_atomically(path, buffer.getbuffer())


def run_name(args: Args) -> str:
    return re.sub(r"[/\\:]", "_", f"{args.env}__{args.exp_name}__{args.seed}")


def open_tensorboard(args: Args, folder: Path, step: int, run_id: str) -> SummaryWriter:
    if args.track:
        options = {"id": run_id, "resume": "allow", "reinit": "finish_previous", "sync_tensorboard": True}
        import_module("wandb").init(project="mssa", name=run_name(args), config=asdict(args), **options)
    writer = SummaryWriter(str(folder), purge_step=step + 1, filename_suffix=".train")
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


@cache
def choose_renderer() -> str:
    """Return the renderer's name. dm_control reads MUJOCO_GL on import, and by itself would ask for a display."""
    import_module("torch._dynamo")  # it loads Triton, which crashes if Mesa has loaded its own LLVM first
    if sys.platform == "linux":
        installed, wanted = "egl" if ctypes.util.find_library("EGL") else "osmesa", os.getenv("PYOPENGL_PLATFORM", "")
        os.environ.setdefault("MUJOCO_GL", {"": installed, "egl": "egl", "osmesa": "osmesa"}.get(wanted, "glfw"))
    warnings.filterwarnings("error", module="glfw")  # it only warns of a missing display
    try:
        from dm_control import mujoco
        from OpenGL import GL

        physics = mujoco.Physics.from_xml_string("<mujoco/>")
        with physics.contexts.gl.make_current() as gl:
            name = gl.call(GL.glGetString, GL.GL_RENDERER).decode()
        physics.free()
    except Exception as error:  # each back end has its own way to fail
        fail(
            f"no working OpenGL with MUJOCO_GL={os.getenv('MUJOCO_GL')} ({error}). On Debian or Ubuntu: "
            "apt install libegl1 libopengl0 libgl1 libgl1-mesa-dri, and unset MUJOCO_GL and PYOPENGL_PLATFORM"
        )
    return f"{name} through {os.getenv('MUJOCO_GL')}"


def find_task(name: str) -> str:
    """The suite's own spelling of `walker_walk`, `Walker-Walk` or `dm_control/walker-walk-v0`, or a Gymnasium id."""
    if is_gymnasium(name.strip()) and not re.fullmatch(r"(dm_?c\w*/.*|[a-z_]+-[a-z_\d]+)-v\d+", name.strip()):
        return name.strip()
    choose_renderer()
    from dm_control import suite

    def letters(text: str) -> str:
        return re.sub(r"^dmc(ontrol)?|v\d+$", "", re.sub(r"[\W_]", "", text.lower()))

    tasks = {letters(domain + task): f"{domain}-{task}" for domain, task in suite.ALL_TASKS}
    nearest = ", ".join(tasks[key] for key in difflib.get_close_matches(letters(name), tasks, cutoff=0))
    check(letters(name) in tasks, f"--env {name} is no task of dm_control, nor a Gymnasium id. Nearest: {nearest}")
    check(not letters(name).startswith("lqr"), f"--env {name} has unbounded actions and no time limit")
    return tasks[letters(name)]


def find_device(name: str) -> torch.device:
    """A GPU counts only if this build of torch has kernels for it: PyPI's has none for the V100 and older cards."""
    oldest = min((int(re.sub(r"\D", "", arch)) for arch in torch.cuda.get_arch_list() if "sm_" in arch), default=0)
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    gpus = [f"cuda:{card}" for card in cards if torch.cuda.get_device_capability(card) >= divmod(oldest, 10)]
    choices = ["auto", "cpu", *(["cuda", *gpus] if gpus else [])]
    check(name in choices, f"--device {name} is absent, or too old for this torch; choose from {', '.join(choices)}")
    if (device := torch.device([*gpus, "cpu"][0] if name in ("auto", "cuda") else name)).type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32
    return device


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


def check_settings(args: Args) -> Args:
    """Refuse flags that do not fit together, or in memory. Returns a copy that holds plain numbers and strings."""
    args = replace(args)
    show = {name: flag(name, value) for name, value in asdict(args).items()}
    wholes = {"crop_size": "render_size", "shared_layers": "conv_layers", "strided_layers": "conv_layers"}
    for part, whole in wholes.items():
        check(getattr(args, part) <= getattr(args, whole), f"{show[part]} exceeds {show[whole]}")
    check(feature_side(args) > 0, f"{show['crop_size']} is too small for {show['conv_layers']}")
    check(args.has_student or not args.robust, "--robust has all its parts at 0. In Python: replace(args, **ROBUST)")
    check(args.eval_episodes or not args.eval, "--eval contradicts --eval-episodes 0")
    check(args.eval_episodes or not args.capture_video, "--capture-video contradicts --eval-episodes 0")
    check(not args.track or find_spec("wandb"), "--track needs `pip install wandb`")
    device = find_device(args.device)
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_limits()[0]
    need = args.buffer_size * (1 + action_repeat(args) / 1000) * 3 * args.render_size**2  # the replay
    need += 1e9 + args.batch_size * args.conv_layers * args.filters * args.crop_size**2 * 3  # roughly, all else
    sizes = f"{show['batch_size']} and {show['buffer_size']}"
    check(args.eval or need < room, f"{sizes} need {need / 1e9:,.1f} GB; the limit on {device} is {room / 1e9:.1f} GB")
    return args


def check_resumable(args: Args, saved: dict[str, Any]) -> None:
    for name, value in saved["args"].items():
        if name not in [*FREE_FLAGS, "total_timesteps"] and getattr(args, name) != value:
            fail(f"{flag(name, getattr(args, name))} contradicts the saved run's {value}")
    reached = min(saved["step"], saved["args"]["total_timesteps"])
    check(args.total_timesteps >= reached, f"--total-timesteps {args.total_timesteps}: the run is at {saved['step']}")


def parse_args(argv: list[str] | None) -> tuple[Args, dict[str, Any] | None]:
    """Flags go over the preset, or over the saved run's settings, which they may not contradict."""
    args, saved = tyro.cli(Args, args=argv), None
    folders = [flag(name, path) for name in ("run_dir", "resume", "eval") if (path := getattr(args, name)) is not None]
    check(len(folders) < 2, " contradicts ".join(folders))
    if (source := args.resume if args.eval is None else args.eval) is None:
        base = Args(env=find_task(args.env), preset=args.preset, robust=args.robust)
    else:
        base = replace(Args(**(saved := load_checkpoint(source))["args"]), run_dir=None, resume=None, device="auto")
    if args.eval:
        episodes = base.eval_episodes or PRESETS[base.preset].eval_episodes
        base = replace(base, eval_episodes=episodes, video_dir=None, capture_video=False, track=False)
    args = tyro.cli(Args, args=argv, default=base)
    args.env, args.video_dir = find_task(args.env), args.video_dir and str(Path(args.video_dir).expanduser().absolute())
    if saved:
        check_resumable(args, saved)
    return check_settings(args), saved


def main(argv: list[str] | None = None) -> None:
    args, _ = parse_args(argv)
    device = find_device(args.device)
    torch.set_num_threads(min(torch.get_num_threads(), math.ceil(host_limits()[1])))
    find_modes(args)  # a fault in the clips shows now
    with closing(make_env(args) if is_gymnasium(args.env) else PixelEnv(args)) as env:
        env.reset(0)  # and so does one in the frames
        machine = {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "precision": "bf16" if args.accelerate and has_bf16(device) and not args.eval else "fp32",
            "renderer": "Gymnasium's" if is_gymnasium(args.env) else choose_renderer(),
            "threads": str(torch.get_num_threads()),
        }
        source = args.eval or args.resume
        folder = run_folder(source) if source else Path(args.run_dir or fresh_folder(args)).expanduser()
        say("\n".join(f"{key}: {value}" for key, value in (machine | {"run": folder}).items()))
        if not args.eval:
            if args.preset == "paper" and device.type == "cpu":
                say("On a CPU the paper's agent takes 10 hours or more. `--preset quick` takes minutes.")
            packages = ["torch", *(["gymnasium"] if is_gymnasium(args.env) else ["mujoco", "dm_control"])]
            train(args, env, folder, machine | {package: version(package) for package in packages})
    try:
        evaluate(args, folder, device)
    except KeyboardInterrupt:
        say("Stopped. The finished modes are stored, and --eval plays them all.", sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None


if __name__ == "__main__":
    main()
