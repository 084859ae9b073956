"""The numbers of a report: statistics over seeds, learning curves, and published figures.

`published_mssa.csv` holds Tables II to V of the MSSA paper. `published_atari.csv` holds the random and human scores
that DeepMind lists in google-deepmind/dqn_zoo.
"""

import csv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

Run = dict[str, Any]
BINS = 20  # points of a learning curve


def published(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(__file__).with_name(f"published_{name}.csv").read_text().splitlines()))


PAPER = {(r["env"], r["variant"], r["mode"]): (float(r["mean"]), float(r["std"])) for r in published("mssa")}
ATARI = {f"ale/{row['game']}-v5": (float(row["random"]), float(row["human"])) for row in published("atari")}


@dataclass
class Row:
    """One agent on one task, over seeds."""

    env: str
    variant: str
    name: str  # the variant, with all else that sets this agent apart, but for `varied`
    varied: dict[str, str]
    runs: list[Run] = field(default_factory=list)
    scores: dict[str, dict[int, float]] = field(default_factory=dict)  # by test, then by seed
    trained: bool = True  # false for a second way to score the runs of another row

    @property
    def agent(self) -> str:
        return ", ".join([self.name, *(f"{axis(names)} {value}" for names, value in self.varied.items())])

    def means(self, test: str) -> list[float]:
        return [mean for _, mean in sorted(self.scores.get(test, {}).items())]


def axis(names: str) -> str:
    """`lambda_rot,lambda_inv` -> `lambda-rot/inv`"""
    first, *others = names.replace("_", "-").split(",")
    stem = first[: first.rfind("-") + 1]
    return "/".join([first, *(name.removeprefix(stem) for name in others)])


def paper_figure(env: str, variant: str, test: str) -> tuple[float, float] | None:
    return PAPER.get((env, variant, test.partition(",")[0]))


def number(value: Any) -> str:
    return f"{value:.0f}" if abs(value) >= 100 or value == 0 else f"{value:.3g}"


def mean_and_std(values: list[float]) -> str:
    """± is the standard deviation over the seeds' means."""
    if len(values) < 2:
        return "".join(map(number, values))
    mean, std = np.mean(values), np.std(values, ddof=1)
    return f"{mean:.0f} ± {std:.0f}" if abs(mean) >= 100 else f"{number(mean)} ± {number(std)}"


def margin(values: list[float]) -> float:
    """Half the width of Student's 95% interval of the mean; NaN for one seed."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.nan


def mean_and_interval(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    mean, half = np.mean(values), margin(values)
    return f"{number(mean)} [{number(mean - half)}, {number(mean + half)}]"


def interquartile_mean(tasks: list[list[float]]) -> str:
    """Over all tasks' runs, with a 95% interval from a bootstrap of the seeds within each task (Agarwal et al.)."""
    if not all(len(task) > 1 for task in tasks):
        return ""

    def statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    low, high = stats.bootstrap(tasks, statistic, method="percentile", rng=0).confidence_interval
    return f"{number(statistic(*map(np.array, tasks)))} [{number(low)}, {number(high)}]"


def thin(curve: list[tuple[int, float]], total: int) -> list[tuple[float, float]]:
    """The last step of each twentieth of a run in which episodes ended, and their mean return."""
    bins: dict[int, list[float]] = {}
    for step, value in curve:
        bins.setdefault(min(BINS, int(np.ceil(round(step * BINS / total, 9)))), []).append(value)
    return [(index * total / BINS, float(f"{np.mean(values):.5g}")) for index, values in sorted(bins.items())]


def curves(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the seeds' returns there: [points], [seeds, points]. Points that a seed lacks are left out."""
    seeds = [dict(run["curve"]) for run in runs]
    steps = sorted(set(seeds[0]).intersection(*seeds))
    return np.array(steps), np.array([[seed[step] for step in steps] for seed in seeds])


def learned(runs: list[Run]) -> bool:
    """Whether the mean curve's last quarter is above its start by over four times its usual change between points."""
    curve = curves(runs)[1].mean(0)
    return len(curve) > 3 and np.median(curve[-len(curve) // 4 :]) - curve[0] > 4 * np.median(np.abs(np.diff(curve)))


def steps_to_match(runs: list[Run], baseline: list[Run]) -> str:
    """When the mean curve first stays at the baseline's final score for two points, if both agents learned at all."""
    if not learned(runs):
        return "no learning seen"
    if not learned(baseline):
        return "no learning seen in A3C"
    steps, returns = curves(runs)
    above = returns.mean(0) >= curves(baseline)[1].mean(0)[-1]
    return next((f"{step:,.0f}" for step in steps[above & np.append(above[1:], True)]), "not reached")
