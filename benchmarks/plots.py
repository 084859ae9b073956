"""The plots of a report. Each answers one question, and each curve or mark carries its own label."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from measures import Row, axis, curves, learned, margin, number, paper_figure

Tasks = dict[str, list[Row]]  # by the task's title
INK, PAPER_INK, BASELINE_INK = "#1f66a8", "#c2410c", "#555555"
STYLE: Any = {
    "text.parse_math": False,  # a name with a dollar in it stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
}


def panels(count: int, columns: int, width: float, height: float, title: str, **options: Any) -> tuple[Figure, Any]:
    lines = math.ceil(count / columns)
    columns = math.ceil(count / lines)
    figure = Figure(figsize=(max(6.5, width * columns), height * lines + 0.7), layout="constrained")
    figure.suptitle(title, wrap=True)
    grid = figure.subplots(lines, columns, squeeze=False, **options).ravel()
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def level(axes: Any, value: float, label: str, color: str) -> None:
    """A line to compare with. Its label stands beside the panel, where no curve can cross it."""
    axes.axhline(value, color=color, linestyle="--", linewidth=1, zorder=1)
    place = {"transform": axes.get_yaxis_transform(), "va": "center"}
    axes.text(1.01, value, f"{label}\n{number(value)}", color=color, size=8, **place)


def learning(rows: dict[str, Row], title: str, sim_steps: bool) -> Figure:
    """How fast does each agent learn? A panel for each, so that no curve hides another."""
    figure, grid = panels(len(rows), 4 if len(rows) > 4 else 2, 3.3, 2.5, title, sharey=True)
    a3c = next((row.runs for row in rows.values() if row.agent == "a3c" and learned(row.runs)), None)
    for axes, (label, row) in zip(grid, rows.items(), strict=True):
        (steps, returns), run = curves(row.runs), row.runs[0]
        scale = run["sim_steps"] / run["step"] if sim_steps else 1
        axes.plot(scale * steps, returns.mean(0), ".-", color=INK, markersize=4)
        axes.fill_between(scale * steps, returns.min(0), returns.max(0), color=INK, alpha=0.15, linewidth=0)
        if not len(steps):
            axes.text(0.5, 0.5, "too few episodes ended", ha="center", transform=axes.transAxes)
        if paper := paper_figure(row.env, "mssa", "train"):
            level(axes, paper[0], "paper's\nMSSA", PAPER_INK)
        if a3c:
            level(axes, curves(a3c)[1].mean(0)[-1], "A3C's\nfinal", BASELINE_INK)
        axes.set(xlim=(0, 1.03 * scale * run["step"]), ymargin=0.1)
        axes.set_title(label.replace(", ", ",\n", 1) if len(label) > 32 else label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("simulator steps" if sim_steps else "agent steps", size="medium")
    figure.supylabel("return in training", size="medium")
    return figure


def scores(tasks: Tasks, test: str) -> Figure:
    """Which agent scores most in this test? A line for each agent, on a panel for each task."""
    heights = [len(rows) + 0.8 for rows in tasks.values()]
    title = f"Evaluation return ({test}): each seed (dots) and their mean (bar)"
    same_scale = all(paper_figure(rows[0].env, "mssa", "train") for rows in tasks.values())
    height = 0.28 * sum(heights) / len(tasks) + (0.4 if same_scale else 0.6)
    figure, grid = panels(len(tasks), 1, 7.5, height, title, height_ratios=heights, sharex=same_scale)
    for axes, (task, rows) in zip(grid, tasks.items(), strict=True):
        for line, row in enumerate(rows):
            mean = np.mean(means := row.means(test))
            axes.barh(line, mean, 0.7, color=INK, alpha=0.3)
            axes.plot(means, line + np.linspace(-0.3, 0.3, len(means) + 2)[1:-1], ".", color=INK)
            axes.text(1.01, line, number(mean), va="center", transform=axes.get_yaxis_transform())
        if paper := paper_figure(rows[0].env, "mssa", test):
            axes.axvline(paper[0], color=PAPER_INK, linestyle="--", linewidth=1)
            text, side = f" the paper's MSSA: {number(paper[0])} ", "right" if paper[0] > 500 else "left"
            axes.text(paper[0], -0.8, text, color=PAPER_INK, size=8, va="center", ha=side)
        axes.set(yticks=range(len(rows)), yticklabels=[row.agent for row in rows], ylim=(len(rows) - 0.4, -1.2))
        axes.set_title(task, loc="left", weight="bold")
    if same_scale:
        grid[0].set_xlim(0, 1010)  # the most that a task of the suite can pay is 1,000
    return figure


def against(rows: list[Row], names: str, task: str, test: str) -> Figure:
    """What is this flag worth? Agents in which nothing was varied stand to the left of its values."""
    baselines, series = [row for row in rows if not row.varied], dict[str, list[Row]]()
    for row in (row for row in rows if names in row.varied):
        others = {key: value for key, value in row.varied.items() if key != names}
        series.setdefault(Row(row.env, row.variant, row.name, others).agent, []).append(row)
    title = f"Evaluation return ({test}) on {task}:\neach seed (dots), and their mean with its 95% interval"
    figure, grid = panels(len(series), 2, 5.5, 3.3, title, sharey=True)
    for axes, (label, points) in zip(grid, series.items(), strict=True):
        for x, row in enumerate([*baselines, *points]):
            mean, color = np.mean(means := row.means(test)), INK if row.varied else BASELINE_INK
            axes.errorbar(x, mean, margin(means), fmt="o", color=color, capsize=4)
            axes.plot([x - 0.12] * len(means), means, ".", color=color, alpha=0.4)
            axes.text(x + 0.09, mean, number(mean), color=color, size=9, va="bottom")
        if paper := paper_figure(rows[0].env, "mssa", test):
            level(axes, paper[0], "paper's\nMSSA", PAPER_INK)
        ticks = [row.agent.replace(" ", "\n") for row in baselines] + [row.varied[names] for row in points]
        axes.set(xticks=range(len(ticks)), xticklabels=ticks, xlim=(-0.5, len(ticks) - 0.2), ymargin=0.1)
        axes.set(xlabel=f"{axis(names)} of {label}", ylabel="return")
    return figure


def draw(tasks: Tasks, tests: list[str], sim_steps: bool) -> Iterator[tuple[str, Figure]]:
    """Each plot that has something to compare, with words for its file name."""
    trained = {task: {row.agent: row for row in rows if row.trained} for task, rows in tasks.items()}
    band = "the seeds' mean and range"
    if len(tasks) > 1 and len(agents := {agent for rows in trained.values() for agent in rows}) == 1:
        rows = {task: row for task, rows in trained.items() for row in rows.values()}
        if all(paper_figure(row.env, "mssa", "train") for row in rows.values()):  # they share a scale
            yield "learning", learning(rows, f"Learning of {agents.pop()}: {band}", sim_steps)
            trained = {}
    for task, rows in trained.items():
        yield f"learning {task}", learning(rows, f"Learning on {task}: {band}", sim_steps)
    for test in tests:
        scored = {task: [row for row in rows if test in row.scores] for task, rows in tasks.items()}
        for task, here in scored.items():
            for names in dict.fromkeys(names for row in here for names in row.varied):
                yield f"{test} against {axis(names)} {task}", against(here, names, task, test)
        plain = {task: here for task, here in scored.items() if here and not any(row.varied for row in here)}
        if sum(map(len, plain.values())) > 1:
            yield f"scores {test}", scores(plain, test)
