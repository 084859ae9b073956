"""Run every task x variant x value x seed, on this machine or on a Ray cluster. Flags after `--` go to the script.

    python benchmarks/sweep.py --script mssa --envs walker-walk --variants sac mssa --out DIR -- --preset quick
    python benchmarks/sweep.py --script mssa --envs walker-walk --variants mssa --vary gamma=0.9,0.99 --out DIR

A rerun does only what is missing. A failed run is reported, and does not stop the others.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import tyro
from variants import SCRIPTS, as_flags, settings_of, variants_of

import mssa_sac
import unreal_a3c
from mssa_sac import check, flag, say

ADAPT = Path(__file__).with_name("adapt.py")
Files = dict[str, bytes]
Commands = list[list[str]]  # each is a program and its flags, and ends where the run folder is to be named


@dataclass
class Sweep:
    """Run every task x variant x value x seed. Flags after `--` go to the script."""

    script: Literal["mssa", "unreal"]
    envs: list[str]
    variants: list[str]  # names from variants.py
    out: Path  # each run goes to OUT/ENV/VARIANT/SEED, or to OUT/ENV/VARIANT/FLAG=VALUE/SEED
    vary: tuple[str, ...] = ()  # FLAG=VALUE,VALUE; FLAG,FLAG=... ties flags; VARIANT:FLAG=... is for one variant
    seeds: tuple[int, ...] = (1, 2, 3)  # for a sampled variant, also the numbers of the samples
    jobs: int = 1  # runs at once on this machine
    ray: str | None = None  # the address of a Ray cluster to run on
    cpus: int = 2  # cores that a run reserves on the cluster
    gpus: float = 0  # GPUs that a run reserves on the cluster; with 0 it uses none


class Job(NamedTuple):
    folder: Path
    flags: list[str]
    variant: str
    varied: dict[str, str]  # "flag,flag" -> their value


def values_for(sweep: Sweep, variant: str) -> list[dict[str, str]]:
    """Every combination of `--vary`. What a variant itself sets is not varied: `rad` runs once, whatever λ is."""
    fixed, lists = settings_of(sweep.script, variant, 0), dict[str, list[str]]()
    taken = {"env", "seed", "exp_name", "run_dir", "resume", "eval"}
    free = {field.name for field in fields(SCRIPTS[sweep.script].Args)} - taken
    for text in sweep.vary:
        if not (match := re.fullmatch(r"(?:([\w-]+):)?([\w,-]+)=([^,]+(?:,[^,]+)*)", text)):
            mssa_sac.fail(f"--vary {text} is not of the form FLAG=VALUE,VALUE")
        only, names, values = match[1], match[2].replace("-", "_"), match[3].split(",")
        check(only in (None, *sweep.variants), f"--vary {text}: {only} is not among --variants")
        for name in names.split(","):
            check(name in free, f"--vary {text}: the script has no flag `{name}` that a sweep can vary")
        if only in (None, variant) and set(names.split(",")) - set(fixed):
            check(set(names.split(",")).isdisjoint(",".join(lists).split(",")), f"--vary {text} repeats a flag")
            lists[names] = values
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def plan(sweep: Sweep, extra: list[str]) -> list[Job]:
    known, jobs = variants_of(sweep.script), {}
    for seed, env, variant in itertools.product(sweep.seeds, sweep.envs, sweep.variants):
        check(variant in known, f"--variants {variant} is unknown; choose from {' '.join(known)}")
        for varied in values_for(sweep, variant):
            settings: dict[str, Any] = {name: value for names, value in varied.items() for name in names.split(",")}
            settings |= settings_of(sweep.script, variant, seed) | {"env": env, "seed": seed}
            levels = [f"{names.replace('_', '-')}={quote(value, safe='')}" for names, value in varied.items()]
            folder = sweep.out.expanduser().joinpath(env.replace("/", "_"), variant, *levels, str(seed))
            jobs[folder] = Job(folder, ["--exp-name", variant, *extra, *as_flags(settings)], variant, varied)
    return list(jobs.values())


def has_scores(path: Path, args: Any, identity: dict[str, Any], films: Path) -> bool:
    """Whether a results file has this identity, and every mode, episode, clip and film that `args` asks for."""
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    wanted: dict[str, str | None] = {"train": None}  # each mode, and the digest of its clips
    if isinstance(args, mssa_sac.Args) and not mssa_sac.is_gymnasium(args.env):
        wanted |= dict.fromkeys(mssa_sac.PALETTES)
        if args.video_dir:  # every task has this mode, and plays `video` before it
            wanted["video_hard"] = mssa_sac.describe_clips(args)["clips_id"]
    if getattr(args, "has_student", False):
        wanted |= {f"teacher/{mode}": clips for mode, clips in wanted.items()}
    for mode, clips in wanted.items() if args.eval_episodes else ():
        score = results.get("eval", {}).get(mode, {"returns": []})
        if len(score["returns"]) < args.eval_episodes or score.get("clips_id") != clips:
            return False
        if args.capture_video and not (films / f"{mode}.mp4").exists():
            return False
    return all(results.get(key) == value for key, value in identity.items())


def commands_for(job: Job, script: Any, workers: int) -> Commands:
    """What the run still needs: to start, to resume, to be evaluated, to be adapted, or nothing."""
    folder, flags = job.folder, job.flags
    saved = script.load_checkpoint(folder) if (folder / "checkpoint.pt").exists() else None
    if script is unreal_a3c:  # other defaults follow the workers, so a run keeps its own whatever --jobs is
        flags = ["--workers", str(saved["args"]["workers"] if saved else workers), *flags]
    args = script.parse_args(flags)[0]
    check(not (args.run_dir or args.resume or args.eval), "a sweep names its own run folders: use --out")
    flags = flags + as_flags({"total_timesteps": args.total_timesteps, "eval_episodes": args.eval_episodes})
    program = [script.__file__, *flags]
    adapt = [[str(ADAPT), *flags]] if job.variant == "pad" and args.eval_episodes else []
    if not saved:
        return [[*program, "--run-dir"], *adapt]

    finished = saved["step"] >= saved["args"]["total_timesteps"] == args.total_timesteps
    free = {*script.FREE_FLAGS, "env", "total_timesteps"} - ({"accelerate", "workers"} if finished else set())
    for name, value in asdict(args).items():
        check(name in free or saved["args"][name] == value, f"it holds a run with {flag(name, saved['args'][name])}")
    if not finished:
        return [[*program, "--resume"], *adapt]
    if not has_scores(
        folder / "results.json", args, {key: saved[key] for key in ("step", "seconds")}, folder / "videos"
    ):
        return [[*program, "--eval" if args.eval_episodes else "--resume"], *adapt]
    identity = {"weights": json.loads((folder / "results.json").read_bytes()).get("weights", "unknown")}
    return [] if has_scores(folder / "adapted.json", args, identity, folder / "adapted" / "videos") else adapt


def execute(commands: Commands, folder: Path, env: dict[str, str], stopped: Callable[[], bool]) -> bool:
    """Run the commands, with their output in `log.txt`, and say whether all succeeded."""
    threads = {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}  # the user's own
    with (folder / "log.txt").open("a") as log:
        for program, *flags in commands:
            words = [str(folder), *flags] if Path(program).name == ADAPT.name else [*flags, str(folder)]
            if stopped():
                return False
            options: Any = {"stdout": log, "stderr": log, "env": {**os.environ, **env, **threads}}
            with subprocess.Popen([sys.executable, program, *words], **options) as process:
                try:
                    while process.poll() is None and not stopped():
                        time.sleep(0.2)
                finally:
                    process.terminate()  # a run that still trains saves, and then ends
            if process.returncode:
                return False
    return True


def pack(folder: Path) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def unpack(files: Files, folder: Path) -> None:
    for name in sorted(files, key=lambda name: name == "checkpoint.pt"):  # last, as the scripts write it
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.partial").write_bytes(files[name])
        (folder / f"{name}.partial").replace(folder / name)


class Board:
    """A Ray actor, through which runs on a cluster learn that the sweep was stopped."""

    def __init__(self) -> None:
        self.stopped, self.begun = False, set[str]()

    def is_stopped(self, run: str) -> bool:
        self.begun.add(run)
        return self.stopped

    def stop(self, run: str) -> bool:
        """Returns whether this run has begun, and so has something to send back."""
        self.stopped = True
        return run in self.begun


def execute_on_node(code: Files, run: Files, commands: Commands, env: dict[str, str], stopped: Any) -> Any:
    """`execute` on a machine that shares no disk with ours: the code and the run folder travel both ways."""
    with tempfile.TemporaryDirectory() as scratch:
        unpack(code, Path(scratch))
        unpack(run, folder := Path(scratch, "run"))
        commands = [[str(Path(scratch, Path(program).name)), *flags] for program, *flags in commands]
        if done := execute(commands, folder, env, stopped):
            shutil.rmtree(folder / "resume", ignore_errors=True)  # gigabytes that a finished run does not need
        return done, pack(folder)


def connect(sweep: Sweep) -> Callable[[Commands, Path, dict[str, str], Callable[[], bool]], bool]:
    """An `execute` that runs on the cluster."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(sweep.ray, ignore_reinit_error=True)
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    remote: Any = ray.remote(num_cpus=sweep.cpus, num_gpus=sweep.gpus)(execute_on_node)  # type: ignore
    code = {path.name: path.read_bytes() for path in (Path(str(SCRIPTS[sweep.script].__file__)), ADAPT)}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)  # to outlive other nodes
    board: Any = ray.remote(Board).options(num_cpus=0, scheduling_strategy=here).remote()

    def execute_remotely(commands: Commands, folder: Path, env: dict[str, str], stopped: Callable[[], bool]) -> bool:
        if not sweep.gpus:  # Ray hides no GPU from a task that reserves none
            env = env | {"CUDA_VISIBLE_DEVICES": ""}
        task = remote.remote(code, pack(folder), commands, env, lambda: ray.get(board.is_stopped.remote(str(folder))))
        while not ray.wait([task], timeout=0.2)[0]:
            if stopped() and not ray.get(board.stop.remote(str(folder))):
                return False
        done, files = ray.get(task)
        unpack(files, folder)
        return done

    return execute_remotely


def main(argv: list[str]) -> None:
    cut = argv.index("--") if "--" in argv else len(argv)
    sweep, extra = tyro.cli(Sweep, args=argv[:cut]), argv[cut + 1 :]
    check(sweep.jobs > 0 and sweep.cpus > 0 and sweep.gpus >= 0, "--jobs and --cpus start at 1, and --gpus at 0")
    script, jobs = SCRIPTS[sweep.script], plan(sweep, extra)
    check(jobs, "--envs, --variants and --seeds each need a value")
    for job in jobs:  # a mistyped flag or value ends the sweep now
        tyro.cli(script.Args, args=job.flags, prog=f"{script.__name__}.py")
    cores = sweep.cpus if sweep.ray else max(1, unreal_a3c.usable_cores() // sweep.jobs)
    workers = cores if sweep.ray else min(cores, unreal_a3c.Args().workers)
    env = {"OMP_NUM_THREADS": str(cores), "LP_NUM_THREADS": str(cores * (cores > 1))}
    failed, todo = [], []

    def report_failure(job: Job, error: BaseException) -> None:
        failed.append(job)
        say(f"FAILED {job.folder}: {str(error).replace('error: ', '')}")

    for job in jobs:
        try:
            commands = commands_for(job, script, workers)
            record = json.dumps({"variant": job.variant, "varied": job.varied})
            mssa_sac.write_atomically(job.folder / "sweep.json", record.encode())
            todo.append((job, commands)) if commands else say(f"skipped {job.folder}")
        except (SystemExit, OSError) as error:
            report_failure(job, error)

    def run(job: Job, commands: Commands) -> None:
        try:
            if launch(commands, job.folder, env, lambda: bool(signals)):
                say(f"done {job.folder}")
            elif not signals:
                mssa_sac.fail((job.folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2])
        except (SystemExit, Exception) as error:
            report_failure(job, error)

    launch = connect(sweep) if sweep.ray else execute
    with mssa_sac.deferred_signals() as signals:
        say(f"runs to do: {len(todo)}")
        with ThreadPoolExecutor(len(jobs) if sweep.ray else sweep.jobs) as pool:
            futures = [pool.submit(run, *pair) for pair in todo]
            while not all(future.done() for future in futures):  # a sleep, unlike a wait, sees any thread's signal
                time.sleep(0.2)
        if signals:
            say("Stopped. The same command goes on from here.", sys.stderr)
            sys.exit(128 + signals[0])
    check(not failed, f"{len(failed)} of {len(jobs)} runs failed; one that started has its output in log.txt")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:  # before any run began
        sys.exit(130)
