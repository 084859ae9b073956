"""Does MSSA work on this machine's GPU? Runs the GPU tests, times a step, then trains, stops and resumes.

    python benchmarks/gpu_check.py

Flags go to the script, so `--device cpu --preset quick` rehearses the check without a GPU.
"""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from speed_mssa import against_plain

import mssa_sac as mssa
from mssa_sac import check

BRIEF = "--learning-starts 250 --first-updates 20 --checkpoint-seconds 2 --eval-episodes 1".split()


def run_tests() -> None:
    tests = Path(__file__).parents[1] / "tests" / "test_mssa_gpu.py"
    check(subprocess.call([sys.executable, "-m", "pytest", "-q", tests]) == 0, "a test failed")


def train_stop_and_resume(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        script, folder = [sys.executable, mssa.__file__], Path(scratch)
        with subprocess.Popen([*script, *BRIEF, *flags, "--run-dir", folder]) as process:
            while process.poll() is None:
                if (folder / "checkpoint.pt").exists() and mssa.load_checkpoint(folder)["updates"] > 50:
                    process.terminate()
                    process.wait()
                time.sleep(0.5)
        check(process.returncode == 128 + signal.SIGTERM, f"training ended with status {process.returncode}")
        before = mssa.load_checkpoint(folder)
        total = before["step"] + 260  # past the end of an episode, where the run logs
        resumed = subprocess.call([*script, *flags, "--resume", folder, "--total-timesteps", str(total)])
        check(resumed == 0, f"resuming ended with status {resumed}")
        after = mssa.load_checkpoint(folder)
        still = [name for name, weights in before["agent"].items() if weights.equal(after["agent"][name])]
        check(after["step"] == total and not still, f"after resuming, these weights did not move: {still}")


def main(flags: list[str]) -> None:
    args, _ = mssa.parse_args(flags)
    device = mssa.find_device(args.device)
    check(device.type == "cuda" or args.device == "cpu", f"torch {torch.__version__} finds no GPU that it can use")
    checks: dict[str, Callable[[], object]] = {
        "GPU tests": run_tests,
        "Faster than plain fp32": lambda: check(against_plain(args) > 1, "try --no-accelerate"),
        "Train, stop, resume and evaluate": lambda: train_stop_and_resume(flags),
    }
    verdicts = {}
    for name, run in checks.items():
        print(f"\n== {name}", flush=True)
        try:
            run()
            verdicts[name] = "passed"
        except (SystemExit, RuntimeError) as error:
            print(error)
            verdicts[name] = f"FAILED, {error}"
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU, so its tests were skipped"
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "mujoco", "dm_control"))
    print(f"\nCard: {card}\nRenderer: {mssa.choose_renderer()}\nVersions: {versions}, CUDA {torch.version.cuda}")
    print(*(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    check(set(verdicts.values()) == {"passed"}, "MSSA does not work as it should here. Please report the lines above")
    print("Verdict: MSSA works here.")


if __name__ == "__main__":
    main(sys.argv[1:])
