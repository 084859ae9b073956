"""The examples of docs/reuse-unreal.md as they stand on the page, in a folder with a copy of the script."""

import math
import re
import shutil
import subprocess
import sys

import pytest
from support import TESTS, UNREAL, events, results, run

import unreal_a3c

PAGE = (TESTS.parent / "docs" / "reuse-unreal.md").read_text()
LOAD, CATCH, CATCH_COMMAND, REPLACED_LOSS, FOURTH_TASK, DQN = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def python(tmp_path):
    shutil.copy(unreal_a3c.__file__, tmp_path)
    shutil.copytree(TESTS / "fixtures" / "unreal_a3c_v1", tmp_path / "runs" / "unreal")
    (tmp_path / "catch.py").write_text(CATCH)

    def python(*arguments, fails=False):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert (done.returncode, "Traceback" in done.stderr) == (fails, fails), done.stderr
        return done.stderr

    return python


def test_load_a_policy(python):
    python("-c", LOAD + "assert actor.episodes[0][1] > 0")


def test_own_environment(python, tmp_path):
    python(*CATCH_COMMAND.split()[1:])
    assert set(results(tmp_path / "runs" / "catch")["eval"]["train"]["returns"]) <= {0, 1}


def test_a_replaced_loss(python, tmp_path):
    (tmp_path / "mine.py").write_text(REPLACED_LOSS)
    python("mine.py")
    uniform = -0.005 * 20 * 6 / 7 * math.log(3)  # the policy is still nearly uniform, and six rows in seven are steps
    logged = events(tmp_path / "runs" / "doubled").Scalars("losses/entropy_loss")[0].value
    assert logged == pytest.approx(2 * uniform, rel=0.15)


def test_a_fourth_task(python, tmp_path):
    source = (tmp_path / "unreal_a3c.py").read_text()
    for hunk in FOURTH_TASK.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        context = "".join(line[1:] for line in lines if line[0] == " ")
        assert source.count(context) == 1
        source = source.replace(context, "".join(line[1:] for line in lines))
    (tmp_path / "unreal_a3c.py").write_text(source)
    python("unreal_a3c.py", *UNREAL, "--env", "catch:Catch-v0", "--total-timesteps", "100", "--run-dir", "fourth")
    assert events(tmp_path / "fourth").Scalars("losses/end_loss")[-1].value > 0
    with pytest.raises(SystemExit, match="edited script, with --lambda-end"):
        run(unreal_a3c, "--eval", tmp_path / "fourth")


def test_a_mistake_in_an_edited_loss_is_shown_with_its_file_and_line(python, tmp_path):
    script, mistake = tmp_path / "unreal_a3c.py", "log_probs * advantages.detatch()"
    script.write_text(source := script.read_text().replace("log_probs * advantages.detach()", mistake))
    line = source[: source.index(mistake)].count("\n") + 1
    error = python("unreal_a3c.py", *UNREAL, "--env", "catch:Catch-v0", fails=True)
    assert f'unreal_a3c.py", line {line}, in policy_loss' in error and mistake in error


def test_the_losses_on_dqn(python):
    parts = "agent.cnn, agent.lstm, agent.policy, agent.control_head, agent.reward_head"
    python("-c", DQN + f"assert all(p.grad.norm() > 0 for part in ({parts}) for p in part.parameters())")
