"""Bad input is refused by name before any run folder exists."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support import TESTS, finish

import mssa_sac
import unreal_a3c

BOTH = pytest.mark.parametrize("script", [mssa_sac, unreal_a3c], ids=["mssa", "unreal"])
COMMON = [
    ("--seed -1", "--seed -1: it should be greater than or equal to 0"),
    ("--total-timesteps 0", "--total-timesteps 0"),
    ("--gamma 1.5", "--gamma 1.5: it should be less than or equal to 1"),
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
    ("--env CartPole-v1", "Discrete.2. is no bounded Box"),
    ("--env Pendulm-v1", "Did you mean: `Pendulum`"),
    ("--env no_module:Thing-v0", "no_module"),
    ("--env Pendulum-v1 --video-dir .", "hardly show in Pendulum-v1"),
    ("--lambda-rot -1", "--lambda-rot -1"),
    ("--lambda-curl inf", "--lambda-curl inf"),
    ("--crop-size 120", "--crop-size 120.*--render-size 100"),
    ("--preset quick --conv-layers 12", "--crop-size 4. is too small for --conv-layers 12"),
    ("--conv-layers 4", "--shared-layers 8.*--conv-layers 4"),
    ("--video-dir .", "holds no clip"),
    ("--video-dir nowhere", "nowhere: no such folder"),
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [(mssa_sac, *case) for case in COMMON + MSSA] + [(unreal_a3c, *case) for case in COMMON],
)
def test_bad_input(script, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        script.main(flags.split())
    assert not os.listdir()


@BOTH
def test_runs_that_start_together_get_a_folder_each(script):
    assert len({script.fresh_folder(script.Args()) for _ in range(3)}) == len(os.listdir("runs")) == 3


@BOTH
@pytest.mark.parametrize(
    "settings",
    [{"__EGL_VENDOR_LIBRARY_FILENAMES": "none"}, {"MUJOCO_GL": "glfw"}],
    ids=["no driver", "no display"],
)
def test_no_opengl_names_the_package(start, script, settings):
    output = finish(start(script, "--env", "dm_control/cartpole-balance", env=settings), code=1)
    assert "libegl1" in output and "Traceback" not in output and not (start.folder / "runs").exists()


@BOTH
def test_the_renderer_follows_pyopengl_platform(start, script):
    """OSMesa works if it is installed. If not, the message must be about it, and not about EGL."""
    flags = ["--env", "dm_control/cartpole-balance", "--total-timesteps", 1, "--eval-episodes", 0]
    process = start(script, *flags, env={"PYOPENGL_PLATFORM": "osmesa"})
    assert "MUJOCO_GL=osmesa" in process.communicate(timeout=300)[0] or process.returncode == 0


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-unpickling",)


@BOTH
def test_bad_checkpoints(script):
    good = TESTS / "fixtures" / f"{script.__name__}_v1" / "checkpoint.pt"
    other = "unreal_a3c" if script is mssa_sac else "mssa_sac"
    path, saved = Path("checkpoint.pt"), torch.load(good)
    cases = [
        ("damaged", lambda: path.write_bytes(good.read_bytes()[:-1000])),
        ("damaged", lambda: path.write_bytes(good.read_bytes()[:50_000] + b"rot" + good.read_bytes()[50_003:])),
        ("plain tensors", lambda: torch.save(MakesFolder(), path)),
        ("not from this script", lambda: torch.save([1, 2], path)),
        ("not from this script", lambda: shutil.copy(TESTS / "fixtures" / f"{other}_v1" / path, path)),
        ("format version 99", lambda: torch.save(saved | {"format_version": 99}, path)),
        (
            "edited script, with --lambda-x 1",
            lambda: torch.save(saved | {"args": {"lambda_x": 1}}, path),
        ),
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
