"""Gather the results of run folders into one small file, with a line of JSON for each run.

    python benchmarks/gather.py runs/sweep --out benchmarks/results/STUDY.jsonl

A line is a run's `results.json` with a thinner curve, its variant, its adapted scores and the command that remakes it.
"""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tyro
from measures import Run, thin
from variants import SCRIPTS, as_flags, variants_of

import mssa_sac
import unreal_a3c
from mssa_sac import check

FOREIGN = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SystemExit)


def script_of(run: Run) -> str:
    return {module.__name__: name for name, module in SCRIPTS.items()}[run["script"]]


def changes(run: Run, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that today's script must be told, beyond those `given`, to match the run's."""
    make, settings = SCRIPTS[script_of(run)].Args, run["settings"]
    stated = {name: settings[name] for name in ("env", "preset", "workers") if name in settings}  # defaults follow them
    if settings.get("robust", False) != given.get("robust", False):
        stated["robust"] = settings.get("robust", False)
    expected = asdict(make(**given | stated))
    return stated | {name: value for name, value in settings.items() if (name, value) not in expected.items()}


def command(run: Run) -> str:
    scores, threads = run["eval"].values(), run["machine"].get("threads")
    flags = changes(run, {}) | {"eval_episodes": max((len(score["returns"]) for score in scores), default=0)}
    flags |= {"video_dir": "CLIPS"} if any("clips" in score for score in scores) else {}
    words = [*([f"OMP_NUM_THREADS={threads}"] if threads else []), "python", f"{run['script']}.py", *as_flags(flags)]
    adapted = any(mode.startswith("adapted/") for mode in run["eval"])
    return shlex.join(words) + " --run-dir RUN && python benchmarks/adapt.py RUN" * adapted


def condense(results: Run) -> Run:
    """What a report needs of a `results.json` of either format, or of a gathered line. Anything else raises."""
    script, settings = script_of(results), results["settings"]
    check(results["format_version"] <= SCRIPTS[script].FORMAT["format_version"], "a newer format")
    run = {key: results[key] for key in ("script", "format_version", "env", "seed", "step", "sim_steps", "machine")}
    if script == "mssa":  # a newer flag defaults to what older runs did
        settings = {k: v for k, v in asdict(mssa_sac.Args()).items() if k not in mssa_sac.FREE_FLAGS} | settings
    else:
        settings = unreal_a3c.OLDER_RUNS | settings | {"workers": int(run["machine"]["workers"])}
    run["variant"] = results.get(
        "variant", settings["exp_name"] if settings["exp_name"] in variants_of(script) else script
    )
    run |= {
        "varied": results.get("varied", {}),
        "weights": results.get("weights"),
        "seconds": round(results["seconds"]),
    }
    run["eval"] = {
        mode: {"mean": float(f"{score['mean']:.6g}"), "returns": [float(f"{x:.4g}") for x in score["returns"]]}
        | {key: score[key] for key in ("clips", "clips_id", "cut") if key in score}
        for mode, score in results["eval"].items()
    }
    run |= {"settings": settings, "curve": thin(results["curve"], settings["total_timesteps"])}
    return {"command": command(run)} | run


def read_folder(folder: Path, notes: list[str]) -> Run:
    """`results.json`, with what a sweep recorded, and the scores of `adapted.json` if these weights earned them."""
    results = json.loads((folder / "results.json").read_bytes())
    if (path := folder / "sweep.json").exists():
        results |= json.loads(path.read_bytes())
    if (path := folder / "adapted.json").exists():
        try:
            adapted = json.loads(path.read_bytes())
            keys = ["weights"] if "weights" in adapted else ["step", "seconds"]  # format 1 has no digest
            check(all(adapted[key] == results[key] for key in keys), "other weights")
            results["eval"] |= {f"adapted/{mode}": score for mode, score in adapted["eval"].items()}
        except FOREIGN:
            notes.append(f"{path}: it is damaged, or its scores are from other weights than the run's")
    return results


def read(source: Path, notes: list[str]) -> list[tuple[str, Run]]:
    """Each finished run in or under `source`, with its origin. All that is left out gets a line in `notes`."""
    check((source := source.expanduser()).exists(), f"{source}: no such file or folder")
    found, begun = list[tuple[str, Any]](), set[Path]()  # lines and run folders; folders in which a run began
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        if path.suffix == ".jsonl":
            found += [(f"{path}:{number}", line) for number, line in enumerate(path.read_bytes().splitlines(), 1)]
        elif path.name == "results.json":
            found.append((str(path), path.parent))
        elif path.name in ("checkpoint.pt", "sweep.json", "adapted.json"):
            begun.add(path.parent)
    notes += [f"{folder}: it has no results.json" for folder in sorted(begun - {item for _, item in found})]
    runs = []
    for origin, item in found:
        try:
            run = condense(read_folder(item, notes) if isinstance(item, Path) else json.loads(item))
        except FOREIGN:
            notes.append(f"{origin}: it is damaged, or is not the results of either script")
            continue
        if run["step"] < (total := run["settings"]["total_timesteps"]):
            notes.append(f"{origin}: it has made {run['step']:,} of its {total:,} steps")
        else:
            runs.append((origin, run))
    return runs


def main(folders: list[Path], /, out: Path) -> None:
    """Gather the results of run folders into one small file.

    Args:
        folders: run folders, folders above them, or gathered files
        out: the study's .jsonl file. It keeps its runs, but for those that are gathered again
    """
    check((out := out.expanduser()).suffix == ".jsonl", f"--out {out} must end in .jsonl")
    notes: list[str] = []
    kept = read(out, notes) if out.exists() else []
    check(not notes, f"--out has a line that would be lost. {' '.join(notes)}")
    new: dict[str, Run] = {}

    def identity(run: Run) -> str:
        return json.dumps([run["env"], run["variant"], run["varied"], run["format_version"], changes(run, {})])

    for origin, run in [pair for folder in folders for pair in read(folder, notes)]:
        if new.setdefault(identity(run), run) != run:
            notes.append(f"{origin}: it repeats the seed and settings of another run")
    print(*(f"Left out {note}\n" for note in notes), sep="", end="")
    check(new, "there is no results.json of a finished run to gather")
    runs = {identity(run): run for _, run in kept} | new
    lines = (json.dumps(run, separators=(",", ":")) + "\n" for _, run in sorted(runs.items()))
    mssa_sac.write_atomically(out, "".join(lines).encode())
    print(f"{out} holds {len(runs)} runs: {len(runs) - len(kept)} added, {len(kept) + len(new) - len(runs)} replaced")


if __name__ == "__main__":
    tyro.cli(main)
