"""Tables and plots from every `results.json` and every gathered `.jsonl` file under a folder.

    python benchmarks/report.py DIR --out DIR

Runs share a section only if their settings agree, apart from the task, its length, the seed and what makes the agent.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gather
import matplotlib
import measures
import numpy as np
import plots
import tyro
from measures import ATARI, Row, Run, interquartile_mean, mean_and_interval, mean_and_std, number, paper_figure
from plots import Tasks
from variants import SCRIPTS, STUDY, STUDY_RANGES, VARIANTS, as_flags, settings_of, variants_of

import mssa_sac
from mssa_sac import check

MODES = ["train", *mssa_sac.PALETTES, *mssa_sac.GREEN_SCREENS]
LENGTH = {"total_timesteps": "{:,} steps", "action_repeat": "action repeat {}"}  # these may differ from task to task
INTRO = """Each score is the mean return in evaluation, and ± is the standard deviation over the seeds. IQM is the
interquartile mean, and brackets hold 95% intervals. Minutes are those of training. An empty cell was not run."""


class Section(NamedTuple):
    study: str
    script: str
    flags: str


def classify(run: Run) -> tuple[str, str, list[str]]:
    """The flags of a run's section, its agent's name, and what gives its task a length."""
    script, settings = gather.script_of(run), run["settings"]
    given = settings_of(script, run["variant"], run["seed"]) if run["variant"] in variants_of(script) else {}
    varied = ",".join(run["varied"]).split(",")
    apart = {"env", "seed", "exp_name", *LENGTH, *varied}
    changed = {name: value for name, value in gather.changes(run, given).items() if name not in apart}
    knobs = {name for variant in VARIANTS[script].values() for name in variant}
    stock = SCRIPTS[script].Args.__dataclass_fields__  # an edited script's own flag belongs to its agent
    own = {name: changed.pop(name) for name in list(changed) if name in knobs or name not in stock}
    experiment = [f"({settings['exp_name']})"] * (settings["exp_name"] not in (run["variant"], run["script"]))
    flags = " ".join(as_flags(changed)) + ", by version 0.1 of the script" * (run["format_version"] == 1)
    length = [text.format(settings[name]) for name, text in LENGTH.items() if settings.get(name) and name not in varied]
    return flags, " ".join([run["variant"], *experiment, *as_flags(own)]), length


def group(runs: list[tuple[str, Run]], notes: list[str]) -> dict[Section, dict[tuple[str, ...], list[Row]]]:
    """Each section's rows, by task. A test is named by its mode and its clips, so that other clips never pool."""
    sections: dict[Section, dict[tuple[str, ...], list[Row]]] = {}
    for origin, run in runs:
        (flags, name, length), script = classify(run), gather.script_of(run)
        study = Path(match[1]).stem if (match := re.fullmatch(r"(.*\.jsonl):\d+", origin)) else script
        rows = sections.setdefault(Section(study, script, flags), {}).setdefault((run["env"], *length), [])
        suffixes = {"": "", "teacher": ", teacher", "adapted": ", adapted"}
        if run["variant"] == "pad":  # of the paper's agents, PAD alone adapts at test time
            suffixes |= {"": ", not adapted", "adapted": ""}
        for who in dict.fromkeys(["", *(mode.rpartition("/")[0] for mode in run["eval"])]):
            new = Row(run["env"], run["variant"], name + suffixes.get(who, f", {who}"), run["varied"], trained=not who)
            if (row := next((row for row in rows if row.agent == new.agent), new)) is new:
                rows.append(row)
            if run["seed"] in [other["seed"] for other in row.runs]:
                notes.append(f"{origin}: it repeats seed {run['seed']} of {row.agent}, with the same settings")
                break
            row.runs.append(run)
            for mode, score in run["eval"].items():
                if mode.rpartition("/")[0] == who:
                    row.scores.setdefault(mode.rpartition("/")[2] + clips_of(score), {})[run["seed"]] = score["mean"]
    return sections


def clips_of(score: dict[str, Any]) -> str:
    digest = f"digest {score['clips_id']}" if "clips_id" in score else "known by name alone"
    return f", {' '.join(score['clips'])} ({digest})" if "clips" in score else ""


def arrange(found: dict[tuple[str, ...], list[Row]], script: str) -> tuple[Tasks, list[str], list[str]]:
    """Put a section in order, with short titles. Returns its tasks, its tests, and a sentence for each set of clips."""
    every = [row for rows in found.values() for row in rows]
    clips = sorted({test.partition(", ")[2] for row in every for test in row.scores} - {""})
    short = {names: f", clips {index}" * (len(clips) > 1) for index, names in enumerate(clips, 1)} | {"": ""}
    for row in every:
        row.scores = {test.partition(", ")[0] + short[test.partition(", ")[2]]: x for test, x in row.scores.items()}
    tests = sorted({test for row in every for test in row.scores})
    tests.sort(key=lambda test: [*MODES, test.partition(",")[0]].index(test.partition(",")[0]))

    def order(row: Row) -> Any:
        values = [(0, float(x)) if re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", x) else (1, x) for x in row.varied.values()]
        return [*variants_of(script), row.variant].index(row.variant), row.name, list(row.varied), values

    lengths = Counter(env for env, *_ in found)
    tasks = {", ".join(key) if lengths[key[0]] > 1 else key[0]: sorted(found[key], key=order) for key in sorted(found)}
    return tasks, tests, [f"The video tests{short[names]}{',' * (len(clips) > 1)} played {names}." for names in clips]


def escape(text: str) -> str:
    """Names stay text in Markdown."""
    return re.sub(r"[|<>*`&$~\\\n]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    """A column with nothing in it is dropped."""
    columns = [[title, "---", *cells] for title, *cells in zip(header, *lines, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in zip(*columns, strict=True))


def span(values: Iterable[float], digits: int = 0) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.{digits}f}" for value in np.quantile(list(values), [0, 1])))


def cell(row: Row, test: str) -> str:
    seeds = sorted(row.scores.get(test, {}))
    some = f" (seed {', '.join(map(str, seeds))})" * (0 < len(seeds) < len(row.runs))
    return mean_and_std(row.means(test)) + some


def score_table(tasks: Tasks, tests: list[str]) -> str:
    """Every agent, and under them what the paper reports for MSSA and for each of them that it has."""
    lines = []
    for task, rows in tasks.items():
        for row in rows:
            episodes = [len(score["returns"]) for run in row.runs for score in run["eval"].values()] or [0]
            lines.append([task, row.agent, *(cell(row, test) for test in tests)])
            lines[-1] += [span(run["settings"]["total_timesteps"] for run in row.runs)]
            lines[-1] += [span((run["seconds"] / 60 for run in row.runs), digits=1)]
            lines[-1] += [", ".join(map(str, sorted(run["seed"] for run in row.runs))), span(episodes)]
        for variant in dict.fromkeys([*(row.variant for row in rows), "mssa"]):
            if any(figures := [paper_figure(rows[0].env, variant, test) for test in tests]):
                cells = ["{:.0f} ± {:.0f}".format(*figure) if figure else "" for figure in figures]
                lines.append([task, f"the paper's {variant}", *cells, "100,000", "", "", ""])
    return table(["Task", "Agent", *tests, "Steps", "Minutes", "Seeds", "Episodes"], lines)


def summary_table(tasks: Tasks, tests: list[str]) -> str:
    """An agent has a figure only where it was scored on every task."""
    lines, by_agent = [], [{row.agent: row for row in rows} for rows in tasks.values()]
    for agent in (agent for agent in by_agent[0] if all(agent in rows for rows in by_agent)):
        columns = [[rows[agent].means(test) for rows in by_agent] for test in tests]
        lines.append([agent, "mean", *(number(np.mean([*map(np.mean, c)])) if all(c) else "" for c in columns)])
        lines.append([agent, "IQM", *map(interquartile_mean, columns)])
    paper = [[paper_figure(rows[0].env, "mssa", test) for rows in tasks.values()] for test in tests]
    means = (number(np.mean([figure[0] for figure in column if figure])) if all(column) else "" for column in paper)
    lines = [line for line in [*lines, ["the paper's mssa", "mean", *means]] if any(line[2:])]
    return table(["Agent", f"Over {len(tasks)} tasks", *tests], lines)


def interval_table(tasks: Tasks, tests: list[str]) -> str:
    swept = [(task, row) for task, rows in tasks.items() if any(row.varied for row in rows) for row in rows]
    lines = [[task, row.agent, *(mean_and_interval(row.means(test)) for test in tests)] for task, row in swept]
    return table(["Task", "Agent", *tests], lines)


def unreal_table(tasks: Tasks) -> str:
    lines = []
    for task, rows in tasks.items():
        a3c = next((row.runs for row in rows if row.agent == "a3c"), None)
        for row in rows:
            means, (random, human) = row.means("train"), ATARI.get(row.env.lower(), (0, 0))
            normalised = [100 * (mean - random) / (human - random) for mean in means if human != random]
            reached = measures.steps_to_match(row.runs, a3c) if a3c else ""
            lines.append([task, row.agent, interquartile_mean([means]), reached, mean_and_std(normalised)])
    header = ["Task", "Agent", "IQM", "Steps to A3C's final training score", "Human-normalised, %"]
    return table(header, [line for line in lines if any(line[2:])])


def sample_table(tasks: Tasks) -> str:
    lines = [
        [task, row.agent, str(run["seed"]), *(f"{run['settings'][name]:g}" for name in STUDY_RANGES)]
        + [number(run["eval"]["train"]["mean"]) if run["eval"] else ""]
        for task, rows in tasks.items()
        for row in rows
        for run in row.runs
        if row.variant in STUDY
    ]
    return table(["Task", "Agent", "Sample", *STUDY_RANGES, "train"], sorted(lines, key=lambda x: (x[0], int(x[2]))))


def machines(tasks: Tasks) -> str:
    used = [run["machine"] for rows in tasks.values() for row in rows for run in row.runs]
    keys = ("device", "precision", "threads")
    kinds = sorted({", ".join(f"{key} {machine[key]}" for key in keys if key in machine) for machine in used})
    return f"Trained with {'; or '.join(kinds)}."


def main(folder: Path, /, out: Path, sim_steps: bool = False) -> None:
    """Tables and plots from every results.json and every gathered .jsonl file under a folder.

    Args:
        folder: where the runs are
        out: where to write report.md and its plots
        sim_steps: plot learning against simulator steps, in place of agent steps
    """
    notes: list[str] = []
    sections, page = group(gather.read(folder, notes), notes), out.expanduser() / "report.md"
    print(*(f"Left out {note}\n" for note in notes), sep="", end="")
    check(sections, f"{folder} holds no results of a finished run")
    old = re.findall(r"\]\(([\w.-]+\.png)\)", page.read_text("utf-8")) if page.exists() else []
    parts, names, studies = ["# Report", INTRO], Counter[str](), Counter[str]()
    mssa_sac.write_atomically(page, page.read_bytes() if page.exists() else b"")  # a bad --out fails now
    for section in sorted(sections):
        tasks, tests, clips = arrange(sections[section], section.script)
        studies[section.study] += 1
        title = f"{section.study} {studies[section.study]}".removesuffix(" 1")
        parts += [f"## {escape(title)}", escape(" ".join([f"Settings: {section.flags}.", machines(tasks), *clips]))]
        parts += [score_table(tasks, tests), interval_table(tasks, tests)]
        if section.script == "unreal":
            parts += [unreal_table(tasks), sample_table(tasks)]
        elif len(tasks) > 1:
            parts.append(summary_table(tasks, tests))
        with matplotlib.rc_context(plots.STYLE):
            for words, figure in plots.draw(tasks, tests, sim_steps):
                names[name := re.sub(r"[^\w.]+", "-", f"{title} {words}").lower()[:150]] += 1
                name += f"-{names[name]}" * (names[name] > 1) + ".png"
                figure.savefig(page.with_name(name), dpi=100)
                parts.append(f"![{escape(re.sub(r'[][]', '', words))}]({name})")
    if notes:
        parts += ["## Left out", "\n".join(f"- {escape(note)}" for note in notes)]
    mssa_sac.write_atomically(page, (text := "\n\n".join(filter(None, parts)) + "\n").encode())
    for name in (name for name in old if f"({name})" not in text):  # plots of the last report that this one lacks
        page.with_name(name).unlink(missing_ok=True)
    print(f"Wrote {page}")


if __name__ == "__main__":
    tyro.cli(main)
