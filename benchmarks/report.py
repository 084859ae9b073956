"""Tables and plots from every `results.json` and `adapted.json` under a folder.

    python benchmarks/report.py DIR --out DIR

Runs share a section only if all their settings agree, apart from the task, the seed and what makes the variant.
`published_mssa.csv` holds Tables II to V of the MSSA paper. `published_atari.csv` holds the random and human
scores that DeepMind lists in google-deepmind/dqn_zoo.
"""

import csv
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy import stats
from variants import STUDY, STUDY_RANGES, VARIANTS

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the scripts of this checkout
import mssa_sac
import unreal_a3c
from mssa_sac import check

Run = dict[str, Any]
Cells = dict[tuple[str, str], list[Run]]  # by task and variant
MODES = ["train", "color_easy", "color_hard", "video"]
BINS = 20  # points of a learning curve
COLORS = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])  # ten strong ones, then their pale twins


def published(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(__file__).with_name(f"published_{name}.csv").read_text().splitlines()))


def classify(run: Run, adapted: bool) -> tuple[tuple[str, str], str]:
    """A run's section, as its script and the flags that differ from the defaults, and its variant's name."""
    script, settings = run["script"].split("_")[0], run["settings"]
    defaults = asdict(mssa_sac.PRESETS[settings["preset"]] if script == "mssa" else unreal_a3c.Args())
    changed = {name: value for name, value in settings.items() if value != defaults[name]}
    changed = {name: value for name, value in changed.items() if name not in ("env", "seed", "exp_name")}
    knobs = {name for variant in VARIANTS[script].values() for name in variant}
    own = {name: changed.pop(name) for name in sorted(knobs & set(changed))}
    matches = (name for name, v in VARIANTS[script].items() if {k: x for k, x in v.items() if x != defaults[k]} == own)
    variant = next(matches, " ".join(f"{name}={value}" for name, value in own.items()))
    if settings["exp_name"] in STUDY:
        variant, changed = settings["exp_name"], {k: v for k, v in changed.items() if k not in STUDY_RANGES}
    if adapted != (variant == "pad"):  # of the paper's agents, PAD alone adapts at test time
        variant += ", adapted" if adapted else ", not adapted"
    changed.pop("total_timesteps", None)
    size = {"preset": settings["preset"]} if script == "mssa" else {"workers": run["machine"]["workers"]}
    flags = size | changed | {"total_timesteps": settings["total_timesteps"]}
    if "video" in run["eval"]:
        flags["video_dir"] = f"({' '.join(run['eval']['video']['clips'])})".replace("`", "'")
    return (script, " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())), variant


def load(folder: Path) -> dict[tuple[str, str], Cells]:
    sections: dict[tuple[str, str], Cells] = defaultdict(lambda: defaultdict(list))
    for path in sorted([*folder.rglob("results.json"), *folder.rglob("adapted.json")]):
        try:
            run = json.loads(path.read_bytes())
            section, variant = classify(run, adapted=path.stem == "adapted")
        except (ValueError, KeyError, TypeError):
            mssa_sac.fail(f"{path} is damaged, or is not the results of either script")
        cell = sections[section][run["env"], variant]
        if run["step"] < run["settings"]["total_timesteps"] or run["seed"] in [other["seed"] for other in cell]:
            print(f"Left out {path}: it is unfinished, or repeats a seed")
            continue
        cell.append(run)
    found = {section: {key: runs for key, runs in cells.items() if runs} for section, cells in sections.items()}
    return {section: cells for section, cells in sorted(found.items()) if cells}


def scores(runs: list[Run], mode: str = "train") -> list[float]:
    return [run["eval"][mode]["mean"] for run in runs if mode in run["eval"]]


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 or value == 0 else f"{value:.3g}"


def mean_and_std(values: list[float]) -> str:
    """± is the standard deviation over the seeds' means."""
    if len(values) < 2:
        return "".join(map(number, values))
    mean, std = float(np.mean(values)), float(np.std(values, ddof=1))
    return f"{mean:.0f} ± {std:.0f}" if abs(mean) >= 100 else f"{number(mean)} ± {number(std)}"


def interquartile_mean(tasks: list[list[float]]) -> str:
    """Over all tasks' runs, with a 95% interval from a bootstrap of the seeds within each task (Agarwal et al.)."""
    if not all(len(task) > 1 for task in tasks):
        return ""

    def statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    low, high = stats.bootstrap(tasks, statistic, method="percentile", rng=0).confidence_interval
    return f"{number(statistic(*map(np.array, tasks)))} [{number(low)}, {number(high)}]"


def learning_curve(run: Run) -> np.ndarray:
    """The mean training return in each twentieth of the run; NaN where no episode ended."""
    total = run["settings"]["total_timesteps"]
    if not run["curve"]:
        return np.full(BINS, np.nan)
    steps, returns = np.array(run["curve"]).T
    return stats.binned_statistic(np.minimum(steps, total) - 0.5, returns, bins=BINS, range=(0, total)).statistic


def mean_curve(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the seeds' returns there: [bins], [seeds, bins]. Bins that a seed lacks are left out."""
    curves = np.array([learning_curve(run) for run in runs])
    full = np.isfinite(curves).all(0)
    return (np.arange(1, BINS + 1) * runs[0]["settings"]["total_timesteps"] / BINS)[full], curves[:, full]


def steps_to_reach(runs: list[Run], score: float) -> float | None:
    steps, curves = mean_curve(runs)
    return next(iter(steps[curves.mean(0) >= score]), None)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    escape = lambda cell: re.sub(r"[|<>*`&\n]", lambda match: f"&#{ord(match[0])};", cell)  # noqa: E731
    return "\n".join(f"| {' | '.join(map(escape, row))} |" for row in [header, ["---"] * len(header), *rows])


def axes_of(cells: Cells, script: str) -> tuple[list[str], list[str]]:
    present = {variant for _, variant in cells}
    known = [variant for variant in VARIANTS[script] if variant in present]
    return sorted({env for env, _ in cells}), known + sorted(present - set(known))


def coverage(runs: list[Run]) -> str:
    episodes = sorted({len(score["returns"]) for run in runs for score in run["eval"].values()}) or [0]
    return f"{', '.join(map(str, sorted(run['seed'] for run in runs)))} ({'/'.join(map(str, episodes))})"


def mssa_tables(cells: Cells, as_published: bool) -> list[str]:
    envs, present = axes_of(cells, "mssa")
    paper = {(r["mode"], r["env"], r["variant"]): f"{r['mean']} ± {r['std']}" for r in published("mssa")}
    variants = list(dict.fromkeys([*(variant for _, _, variant in paper), *present]))  # what was not run stays empty
    parts = []
    for mode in MODES:
        grid = {variant: [scores(cells.get((env, variant), []), mode) for env in envs] for variant in variants}
        rows = []
        for i, env in enumerate(envs):
            rows.append([env, *(mean_and_std(column[i]) for column in grid.values())])
            if as_published and (mode, env, "sac") in paper:
                rows.append([f"{env}, published", *(paper.get((mode, env, variant), "") for variant in variants)])
        if len(envs) > 1:
            means = (number(float(np.mean([np.mean(s) for s in c]))) if all(c) else "" for c in grid.values())
            rows.append(["Average", *means])
        rows.append(["IQM [95%]", *map(interquartile_mean, grid.values())])
        parts += [f"### {mode}", table(["Task", *variants], rows)]
    rows = [[env, *(coverage(cells[env, v]) if (env, v) in cells else "" for v in variants)] for env in envs]
    return [*parts, "### Seeds (episodes a mode)", table(["Task", *variants], rows)]


def unreal_tables(cells: Cells) -> list[str]:
    envs, variants = axes_of(cells, "unreal")
    atari = {f"ale/{row['game']}-v5": (float(row["random"]), float(row["human"])) for row in published("atari")}
    parts = []
    for env in envs:
        header = ["Variant", "Seeds (episodes)", "Score", "IQM [95%]", "Steps to A3C's final training score"]
        a3c = mean_curve(cells[env, "a3c"])[1].mean(0) if (env, "a3c") in cells else np.array([])
        rows = []
        for variant in (variant for variant in variants if (env, variant) in cells):
            runs, reached = cells[env, variant], ""
            if len(a3c):
                steps = steps_to_reach(runs, a3c[-1])
                reached = "not reached" if steps is None else f"{steps:,.0f}"
            final = scores(runs)
            rows.append([variant, coverage(runs), mean_and_std(final), interquartile_mean([final]), reached])
            if env.lower() in atari:
                random, human = atari[env.lower()]
                rows[-1].append(mean_and_std([100 * (score - random) / (human - random) for score in final]))
        parts += [f"### {env}", table(header + ["Human-normalised, %"] * (env.lower() in atari), rows)]
        samples = {v: {run["seed"]: run for run in cells[env, v]} for v in STUDY if (env, v) in cells}
        if draws := {seed: run["settings"] for runs in samples.values() for seed, run in runs.items()}:
            rows = [
                [str(seed), *(f"{draws[seed][name]:g}" for name in STUDY_RANGES)]
                + [mean_and_std(scores([runs[seed]])) if seed in runs else "" for runs in samples.values()]
                for seed in sorted(draws)
            ]
            parts.append(table(["Sample", *STUDY_RANGES, *samples], rows))
    return parts


def plot(cells: Cells, script: str, path: Path) -> None:
    """For each task: learning curves (the seeds' mean and range), and final scores (a dot for each seed)."""
    envs, variants = axes_of(cells, script)
    figure = Figure(figsize=(12, 3.8 * len(envs)), layout="constrained")
    for env, (left, right) in zip(envs, figure.subplots(len(envs), 2, squeeze=False), strict=True):
        here = [variant for variant in variants if (env, variant) in cells]
        modes = [mode for mode in MODES if any(scores(cells[env, variant], mode) for variant in here)]
        for i, variant in enumerate(here):
            (steps, curves), color = mean_curve(cells[env, variant]), COLORS[variants.index(variant) % len(COLORS)]
            left.plot(steps, curves.mean(0), ".-", color=color, label=variant)
            left.fill_between(steps, curves.min(0), curves.max(0), color=color, alpha=0.12, linewidth=0)
            for j, mode in enumerate(modes):
                if final := scores(cells[env, variant], mode):
                    x = j + 0.8 * ((i + 0.5) / len(here) - 0.5)
                    right.bar(x, np.mean(final), 0.72 / len(here), color=color, alpha=0.7)
                    right.plot([x] * len(final), final, "k.", markersize=4)
        if not any(len(line.get_xdata()) for line in left.lines):
            left.text(0.5, 0.5, "no training episode ended", ha="center", transform=left.transAxes)
        left.set(title=f"{env}: training", xlabel="agent steps", ylabel="return")
        left.legend(fontsize="small", ncols=2)
        right.set(title=f"{env}: evaluation", xticks=range(len(modes)), xticklabels=modes)
    figure.savefig(path, dpi=80)


def main(folder: Path, /, out: Path) -> None:
    """Tables and plots from every results.json under a folder.

    Args:
        folder: where the runs are
        out: where to write report.md and its plots
    """
    sections, out = load(folder.expanduser()), out.expanduser()
    check(sections, f"{folder} holds no results.json of a finished run")
    out.mkdir(parents=True, exist_ok=True)
    parts = [
        "# Report",
        "Evaluation returns. ± is the standard deviation over the seeds' means. Empty cells were not run.",
    ]
    for index, ((script, flags), cells) in enumerate(sections.items(), 1):
        plot(cells, script, out / f"{script}-{index}.png")
        parts += [f"## {script.upper()}: `{flags}`", f"![Learning curves and final scores]({script}-{index}.png)"]
        as_published = flags.partition(" --video-dir")[0] == "--preset paper --total-timesteps 100000"
        parts += mssa_tables(cells, as_published) if script == "mssa" else unreal_tables(cells)
    (out / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"Wrote {out / 'report.md'}")


if __name__ == "__main__":
    tyro.cli(main)
