"""Pictures that explain a run's agent. The demo and the notebooks draw with these functions too.

    python benchmarks/pictures.py RUN --out DIR [--video-dir CLIPS]

From an MSSA run: `environments.png` and `batch.png`. From an UNREAL run: `pixel_control.png`.
"""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the scripts of this checkout
import mssa_sac as mssa
import unreal_a3c as unreal

COLUMNS = 8


def draw(rows: dict[str, Tensor], titles: dict[str, list[str]] | None = None, inches: float = 1.2) -> Figure:
    """A row is pictures [N, H, W, 3], or maps [N, H, W] on one colour scale. `titles` names a row's panels."""
    columns, titles = len(next(iter(rows.values()))), titles or {}
    size = (inches * columns + 0.5, inches * len(rows) + 0.3 * len(titles))
    figure = Figure(figsize=size, dpi=80, layout="compressed")
    for (name, images), panels in zip(rows.items(), figure.subplots(len(rows), columns, squeeze=False), strict=True):
        scale = {"vmin": float(images.min()), "vmax": float(images.max())} if images.ndim == 3 else {}
        for image, panel, title in zip(images, panels, titles.get(name, [""] * columns), strict=True):
            shown = panel.imshow(image.numpy(), interpolation="nearest", **scale)
            panel.set(xticks=[], yticks=[], title=title)
        panels[0].set_ylabel(name)
        if scale:
            figure.colorbar(shown, ax=panels, pad=0.01, aspect=10)
    return figure


def bars(title: str, values: dict[str, float], label: str = "{:.3g}") -> Figure:
    """One bar for each value, with its name on the left and its number on the right."""
    axes = (figure := Figure(figsize=(7, 0.7 + 0.35 * len(values)), dpi=80, layout="constrained")).subplots()
    axes.bar_label(axes.barh(list(values), list(values.values())), fmt=label, padding=3)
    axes.set(title=title, xticks=[], frame_on=False, xmargin=0.15)
    axes.invert_yaxis()
    return figure


def watch(env: mssa.PixelEnv, policy: mssa.Policy) -> Iterator[tuple[Tensor, float]]:
    """The first evaluation episode, a step at a time: the stack [C, H, W] that the agent sees, and its score so far."""
    stack, score = env.reset(0, evaluation=True).repeat(mssa.STACK, 1, 1), 0.0
    while not (env.terminated or env.truncated):
        frame, reward = env.step(policy(stack[None])[0])
        stack, score = torch.cat([stack[3:], frame]), score + reward
        yield stack, score


def play(args: mssa.Args, mode: str, policy: mssa.Policy, steps: int = 60) -> Tensor:
    """The stacks of an episode's first steps in one test environment. [steps, C, H, W]"""
    with closing(mssa.make_env(args, mode)) as env:
        return torch.stack([stack for stack, _ in islice(watch(env, policy), steps)])


def newest_frames(stacks: Tensor) -> Tensor:
    """[N, C, H, W] -> [N, H, W, 3]"""
    return stacks[:, -3:].movedim(1, 3)


def draw_batch(stored: Tensor, args: mssa.Args) -> Figure:
    """Stacks [N, C, H, W] as the replay holds them, and after each augmentation."""
    cropped = mssa.random_crop(stored, args.crop_size)
    rows = {"stored": stored, "cropped": cropped}
    if args.gray_prob:
        rows["grayscale"] = mssa.random_grayscale(cropped, args.gray_prob)
    rows["rotated"], turns = mssa.rotate(rows.get("grayscale", cropped))
    if args.has_student:
        rows["distorted"] = mssa.distort(cropped, args)
    labels = {"rotated": [f"{90 * turn}°" for turn in turns.tolist()]}
    return draw({name: newest_frames(stacks) for name, stacks in rows.items()}, labels)


def mssa_pictures(agent: mssa.Agent, video_dir: Path | None) -> dict[str, Figure]:
    args = replace(agent.args, video_dir=str(video_dir) if video_dir else None, eval_episodes=1)
    episodes = {mode: play(args, mode, agent.act) for mode in mssa.find_modes(args)}
    ends = newest_frames(torch.stack([stacks[-1] for stacks in episodes.values()]))
    stored = episodes["train"][torch.randint(len(episodes["train"]), (COLUMNS,))]
    return {"environments": draw({args.env: ends}, {args.env: list(episodes)}, 2.2), "batch": draw_batch(stored, args)}


@torch.no_grad()
def expected_change(agent: unreal.Agent, steps: unreal.Steps) -> Tensor:
    """Pixel control's Q-values of the actions that the first sequence took. [T, 20, 20]"""
    q = unreal.dueling(agent.decode(agent(steps)[0]))
    return q[torch.arange(len(q) - 1), 0, steps.action[1:, 0]]


def draw_pixel_control(agent: unreal.Agent, steps: unreal.Steps) -> Figure:
    """The first sequence's frames, how much each cell then changes, and the change that the agent expects."""
    actions, _, _, valid = (field[:, 0] for field in steps.transitions(agent.args.gamma))
    rewards = unreal.pixel_rewards(steps.frame)[:, 0] * valid[:, None, None]
    titles = [f"action {action}" if acted else "the end" for action, acted in zip(actions.tolist(), valid, strict=True)]
    rows = {"frame": steps.frame[:-1, 0], "reward": rewards, "Q": expected_change(agent, steps)}
    return draw(rows, {"frame": titles})


def unreal_pictures(agent: unreal.Agent) -> dict[str, Figure]:
    args = agent.args
    mssa.check(args.lambda_pc and args.control in ("pixel", "change"), "this run was trained without pixel control")
    with closing(unreal.make_env(args.env, args.coarse_render)) as env:
        steps = unreal.Actor([env], args.hidden_size, seed=[args.seed]).unroll(agent, 30)
    return {"pixel_control": draw_pixel_control(agent, steps.at(slice(-COLUMNS - 1, None)))}


def main(run: Path, /, out: Path, video_dir: Path | None = None) -> None:
    """Pictures that explain a run's agent.

    Args:
        run: the folder of an MSSA or UNREAL run
        out: where to write the pictures
        video_dir: a background clip, or a folder of them; adds MSSA's `video` and `video_hard` test environments
    """
    saved, out = mssa.load_tensors(mssa.run_folder(run) / "checkpoint.pt"), out.expanduser()
    torch.manual_seed(0)
    if isinstance(saved, dict) and saved.get("script") == unreal.FORMAT["script"]:
        figures = unreal_pictures(unreal.load_agent(unreal.load_checkpoint(run)))
    else:
        figures = mssa_pictures(mssa.load_agent(mssa.load_checkpoint(run)), video_dir)
    out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(path := out / f"{name}.png")
        print(f"Wrote {path}")


if __name__ == "__main__":
    tyro.cli(main)
