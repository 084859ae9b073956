"""The examples of docs/reuse.md as they stand on the page, in a folder with copies of the scripts."""

import re
import shutil
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_runs import MSSA, TESTS, UNREAL, checkpoint, results

pytestmark = pytest.mark.slow
PAGE = (TESTS.parent / "docs" / "reuse.md").read_text()
LOAD_MSSA, LOAD_UNREAL, CATCH, CATCH_COMMAND, DOT, MSSA_TASK, UNREAL_TASK, ON_POLICY, DQN = re.findall(
    r"```\w+\n(.*?)```", PAGE, re.DOTALL
)


@pytest.fixture
def python(tmp_path):
    for script in ("mssa_sac", "unreal_a3c"):
        shutil.copy(TESTS.parent / f"{script}.py", tmp_path)
        shutil.copytree(TESTS / "fixtures" / f"{script}_v1", tmp_path / "runs" / script.split("_")[0])
    (tmp_path / "catch.py").write_text(CATCH)

    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

    return run


def test_load_a_policy(python):
    assert all(len([line for line in example.splitlines() if line]) == 5 for example in (LOAD_MSSA, LOAD_UNREAL))
    python("-c", LOAD_MSSA + "assert frame.shape == stack[:3].shape and reward >= 0")
    python("-c", LOAD_UNREAL + "assert actor.episodes[0][1] > 0")


def test_own_environments(python, tmp_path):
    python(*CATCH_COMMAND.split()[1:])
    assert set(results(tmp_path / "runs" / "catch")["eval"]["train"]["returns"]) <= {0, 1}
    python("-c", DOT + "assert mssa.load_agent(mssa.load_checkpoint('runs/dot')).args == args")
    saved = checkpoint(tmp_path / "runs" / "dot")
    assert (saved["sim_steps"], saved["updates"], len(saved["curve"])) == (540, 40, 27)


@pytest.mark.parametrize(
    ("script", "diff", "flags", "loss"),
    [
        ("mssa_sac.py", MSSA_TASK, [*MSSA, "--total-timesteps", "20", "--lambda-mode", "separate"], "reward"),
        ("unreal_a3c.py", UNREAL_TASK, [*UNREAL, "--env", "catch:Catch-v0", "--total-timesteps", "100"], "end"),
    ],
    ids=["mssa", "unreal"],
)
def test_a_fourth_task(python, tmp_path, script, diff, flags, loss):
    source = (tmp_path / script).read_text()
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        context = "".join(line[1:] for line in lines if line[0] == " ")
        assert source.count(context) == 1
        source = source.replace(context, "".join(line[1:] for line in lines))
    (tmp_path / script).write_text(source)
    python(script, *flags, "--run-dir", "fourth")
    assert EventAccumulator(str(tmp_path / "fourth")).Reload().Scalars(f"losses/{loss}_loss")[-1].value > 0


@pytest.mark.parametrize(
    ("example", "parts"),
    [
        (ON_POLICY, "agent.encoder, agent.rotation_head, agent.inverse_head, head"),
        (DQN, "agent.cnn, agent.lstm, agent.policy, agent.control_head, agent.reward_head"),
    ],
    ids=["on-policy", "dqn"],
)
def test_losses_on_another_algorithm(python, example, parts):
    python("-c", example + f"assert all(p.grad.norm() > 0 for part in ({parts}) for p in part.parameters())")
