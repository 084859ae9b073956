"""What both scripts do with scores, and with the limits of their host."""

import json

import psutil
import pytest
import torch
from support import TESTS

import mssa_sac
import unreal_a3c

pytestmark = pytest.mark.parametrize("script", [mssa_sac, unreal_a3c], ids=["mssa", "unreal"])


def score(*returns):
    return {"mean": sum(returns) / len(returns), "std": 0.0, "returns": list(returns)}


@pytest.fixture
def write(script, tmp_path):
    """Store scores of the fixture's weights, or of others at the same step, and read the file back."""
    saved, path = script.load_checkpoint(TESTS / "fixtures" / f"{script.__name__}_v1"), tmp_path / "results.json"

    def write(other_weights=False, **scores):
        agent = {name: torch.zeros_like(w) for name, w in saved["agent"].items()} if other_weights else saved["agent"]
        script.write_results(path, saved | {"agent": agent}, scores)
        return json.loads(path.read_text())

    return write


def test_a_shorter_evaluation_replaces_no_longer_one(write):
    write(train=score(1, 2, 3))
    results = write(train=score(9))
    assert results["eval"]["train"]["returns"] == [1, 2, 3]
    assert [earlier["returns"] for earlier in results["history"]] == [[1, 2, 3], [9]]
    assert write(train=score(1, 2, 3, 4))["eval"]["train"]["mean"] == 2.5


def test_a_score_stands_only_beside_the_weights_that_earned_it(write):
    first = write(train=score(1, 2, 3))
    other = write(other_weights=True)
    assert other["step"] == first["step"] and other["eval"] == {} and other["history"] == first["history"]
    assert write()["eval"] == first["eval"]


def test_damaged_results_are_set_aside(write, tmp_path):
    (tmp_path / "results.json").write_text('{"eval": {"train": {"mean": 7')
    assert write(train=score(1))["eval"]["train"]["mean"] == 1
    assert [path.read_text()[-1] for path in tmp_path.glob("results.damaged-*")] == ["7"]


@pytest.mark.parametrize(
    ("groups", "files", "variables"),
    [
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max", "job/step/cpu.max": "50 100"}, {}),
        ("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
         {"memory/memory.limit_in_bytes": 2**30, "cpu,cpuacct/cpu.cfs_quota_us": 50,
          "cpu,cpuacct/cpu.cfs_period_us": 100}, {}),
        ("0::/", {"cpu.max": "50 100"}, {"SLURM_MEM_PER_NODE": "1024", "SLURM_CPUS_ON_NODE": "1"}),
    ],
    ids=["cgroup 2", "cgroup 1", "slurm"],
)  # fmt: skip
def test_host_limits(script, tmp_path, monkeypatch, groups, files, variables):
    for name, text in (
        {f"sys/fs/cgroup/{n}": text for n, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert script.host_limits(tmp_path) == (2**30, 0.5) and psutil.virtual_memory().total > 2**30
