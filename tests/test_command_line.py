"""Bad input is refused by name before any run folder exists, and each script declares what it needs."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch

import mssa_sac
import unreal_a3c

TESTS = Path(__file__).parent
BOTH = pytest.mark.parametrize("script", [mssa_sac, unreal_a3c], ids=["mssa", "unreal"])
COMMON = [
    ("--seed -1", "--seed -1 must be from 0"),
    ("--total-timesteps 0", "--total-timesteps 0"),
    ("--gamma 1.5", "--gamma 1.5 must be from 0 and up to 1"),
    ("--learning-rate nan", "--learning-rate nan"),
    ("--buffer-size 10000000000", "--buffer-size 10000000000 need.* GB"),
    ("--device cuda:99", "--device cuda:99"),
    ("--eval nowhere", "nowhere/checkpoint.pt is missing"),
    ("--resume a --run-dir b", "--run-dir b contradicts --resume a"),
    ("--capture-video --eval-episodes 0", "--capture-video contradicts"),
    ("--run-dir /dev/null/run", "--run-dir.*/dev/null/run"),
]
MSSA = [
    ("--env walker-wlak", "--env walker-wlak.*Nearest: walker-walk"),
    ("--env lqr-lqr_2_1", "unbounded actions"),
    ("--lambda-rot -1", "--lambda-rot -1"),
    ("--lambda-curl inf", "--lambda-curl inf"),
    ("--crop-size 120", "--crop-size 120.*--render-size 100"),
    ("--preset quick --conv-layers 12", "--crop-size 44 is too small for --conv-layers 12"),
    ("--conv-layers 4", "--shared-layers 8.*--conv-layers 4"),
    ("--video-dir .", "holds no clip"),
    ("--video-dir nowhere", "nowhere: no such folder"),
]
UNREAL = [
    ("--env doom/health_gatering", "Nearest: doom/health_gathering"),
    ("--env ALE/Pnog-v5", "Nearest: .*ALE/Pong-v5"),
    ("--env doom/cig", "several players"),
    ("--env doom/doom2", "needs maps"),
    ("--env CartPole-v1", "image observations"),
    ("--env Pendulum-v1", "discrete actions"),
    ("--env no_module:Thing-v0", "no_module"),
    ("--env dm_control/walker-walk", "6 actuators"),
    ("--workers 0", "--workers 0"),
    ("--buffer-size 10", "--buffer-size 10 must hold a sequence of 21"),
    ("--control feature --lambda-pc 0", "--control feature contradicts"),
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [(mssa_sac, *case) for case in COMMON + MSSA] + [(unreal_a3c, *case) for case in COMMON + UNREAL],
)
def test_bad_input(script, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        script.main(flags.split())
    assert not os.listdir()


@BOTH
def test_runs_that_start_together_get_a_folder_each(script):
    assert len({script.fresh_folder(script.Args()) for _ in range(3)}) == len(os.listdir("runs")) == 3


def test_lab_must_be_built_from_source(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepmind_lab", None)
    with pytest.raises(SystemExit, match="built from source"):
        unreal_a3c.main(["--env", "dmlab/lt_chasm"])


@pytest.mark.slow
@BOTH
def test_no_opengl_names_the_package(script):
    command = [sys.executable, script.__file__, "--env", "dm_control/cartpole-balance"]
    broken = os.environ | {"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": "none"}
    process = subprocess.run(command, env=broken, capture_output=True, text=True, timeout=60)
    assert process.returncode == 1 and "libegl1" in process.stderr and "Traceback" not in process.stderr
    assert not os.listdir()


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-unpickling",)


@BOTH
def test_bad_checkpoints(script):
    good = TESTS / "fixtures" / f"{script.__name__}_v1" / "checkpoint.pt"
    other = "unreal_a3c" if script is mssa_sac else "mssa_sac"
    path = Path("checkpoint.pt")
    cases = [
        ("damaged", lambda: path.write_bytes(good.read_bytes()[:-1000])),
        ("damaged", lambda: path.write_bytes(good.read_bytes()[:50_000] + b"rot" + good.read_bytes()[50_003:])),
        ("plain tensors", lambda: torch.save(MakesFolder(), path)),
        ("not from this script", lambda: torch.save([1, 2], path)),
        ("not from this script", lambda: shutil.copy(TESTS / "fixtures" / f"{other}_v1" / path, path)),
        ("format version 2", lambda: torch.save(torch.load(good) | {"format_version": 2}, path)),
    ]
    for message, write in cases:
        write()
        for flag in ("--eval", "--resume"):
            with pytest.raises(SystemExit, match=message):
                script.main([flag, "."])
    assert os.listdir() == ["checkpoint.pt"]


@BOTH
@pytest.mark.parametrize(
    ("flags", "message"),
    [("--gamma 0.5", "--gamma 0.5 contradicts"), ("--seed 2", "--seed 2 contradicts"),
     ("--total-timesteps 2", "--total-timesteps 2: the run is at")],
)  # fmt: skip
def test_flags_may_not_contradict_a_saved_run(script, flags, message):
    shutil.copytree(TESTS / "fixtures" / f"{script.__name__}_v1", "run")
    with pytest.raises(SystemExit, match=message):
        script.main(["--resume", "run", *flags.split()])


def test_explicit_flags_override_the_preset_even_with_the_papers_value():
    args, _ = mssa_sac.parse_args(["--batch_size", "128", "--preset", "quick"])
    assert (args.batch_size, args.render_size, args.eval_episodes) == (128, 48, 10)


@BOTH
def test_inline_metadata_lists_what_the_script_imports(script):
    source = Path(script.__file__).read_text()
    header = tomllib.loads(re.sub(r"(?m)^# ?", "", re.search(r"(?s)# /// script\n(.*?)# ///", source)[1]))
    nodes = list(ast.walk(ast.parse(source)))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    owners = packages_distributions()
    imported = {owner.lower() for module in modules for owner in owners.get(module.split(".")[0], [])}
    imported |= {"tensorboard", "mujoco"}  # through torch and dm_control
    lines = (TESTS.parent / "requirements.txt").read_text().split()
    assert header["dependencies"] == [line for line in lines if line.split(">=")[0] in imported]
