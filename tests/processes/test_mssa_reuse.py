"""The examples of docs/reuse.md as they stand on the page, in a folder with a copy of the script."""

import re
import shutil
import subprocess
import sys

import pytest
from support import MSSA, TESTS, checkpoint, events, run

import mssa_sac

PAGE = (TESTS.parent / "docs" / "reuse.md").read_text()
LOAD, DOT, FOURTH_TASK, ON_POLICY = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def python(tmp_path):
    shutil.copy(mssa_sac.__file__, tmp_path)
    shutil.copytree(TESTS / "fixtures" / "mssa_sac_v1", tmp_path / "runs" / "mssa")

    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

    return python


def test_load_a_policy(python):
    python("-c", LOAD + "assert frame.shape == stack[:3].shape and reward >= 0")


def test_own_environment(python, tmp_path):
    python("-c", DOT + "assert mssa.load_agent(mssa.load_checkpoint('runs/dot')).args == args")
    saved = checkpoint(tmp_path / "runs" / "dot")
    assert (saved["sim_steps"], len(saved["curve"])) == (540, 27) and saved["updates"] > 0


def test_a_fourth_task(python, tmp_path):
    source = (tmp_path / "mssa_sac.py").read_text()
    for hunk in FOURTH_TASK.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        context = "".join(line[1:] for line in lines if line[0] == " ")
        assert source.count(context) == 1
        source = source.replace(context, "".join(line[1:] for line in lines))
    (tmp_path / "mssa_sac.py").write_text(source)
    python("mssa_sac.py", *MSSA, "--total-timesteps", "20", "--run-dir", "fourth")
    for tag in ("losses/reward_loss", "gradient_share/reward"):
        assert events(tmp_path / "fourth").Scalars(tag)[-1].value > 0
    with pytest.raises(SystemExit, match="edited script, with --lambda-reward"):
        run(mssa_sac, "--eval", tmp_path / "fourth")


def test_the_losses_on_an_on_policy_learner(python):
    parts = "agent.encoder, agent.rotation_head, agent.inverse_head, head"
    python("-c", ON_POLICY + f"assert all(p.grad.norm() > 0 for part in ({parts}) for p in part.parameters())")
