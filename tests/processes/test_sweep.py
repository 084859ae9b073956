"""Whole sweeps of tiny runs, here and on a cluster, and a report of them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest
import report
import sweep
from support import FOREVER, MSSA, TESTS, UNREAL, checkpoint, finish, results, wait_until, write_clip

import mssa_sac


def options(out, variant="mssa", *more):
    return ["--script", "mssa", "--envs", "cartpole-balance", "--variants", variant, "--out", str(out), *more]


def test_a_sweep_does_only_what_is_missing_and_outlives_a_failure(tmp_path, capsys):
    def go(*flags, more=()):
        flags = [*MSSA, "--total-timesteps", "14", "--eval-episodes", "1", "--video-dir", str(clip), *flags]
        sweep.main([*options(tmp_path, "pad", "--seeds", "1", "--vary", "tau=0.5", *more), "--", *flags])
        return capsys.readouterr().out

    def adapted():
        return json.loads((folder / "adapted.json").read_text())

    folder = tmp_path / "cartpole-balance" / "pad" / "tau=0.5" / "1"
    write_clip(clip := tmp_path / "clip.mp4", [(200, 0, 0)] * 3)
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        go(more=["--envs", "no-such", "cartpole-balance"])
    assert "--env no-such is no task" in capsys.readouterr().out
    assert "skipped" in go()
    for flags, cause in [(["--gamma", "0.5"], "a run with --gamma"), (["--no-accelerate"], "a run with --accelerate")]:
        with pytest.raises(SystemExit):
            go(*flags)
        assert cause in capsys.readouterr().out

    go("--total-timesteps", "16")
    before = results(folder)
    assert before["step"] == 16 and before["settings"]["tau"] == 0.5 and adapted()["weights"] == before["weights"]

    def needs(*flags):
        flags = [*MSSA, "--total-timesteps", "16", "--eval-episodes", "1", "--video-dir", str(clip), *flags]
        [job] = sweep.plan(sweep.Sweep("mssa", ["cartpole-balance"], ["pad"], tmp_path, ("tau=0.5",), (1,)), flags)
        return sweep.commands_for(job, mssa_sac, 1)

    assert not needs() and needs("--eval-episodes", "2") and needs("--capture-video")
    (folder / "adapted.json").write_text(json.dumps(adapted() | {"weights": "older"}))
    assert [os.path.basename(command[0]) for command in needs()] == ["adapt.py"]
    write_clip(clip, [(0, 0, 200)] * 3)  # another clip under the same name
    assert len(needs()) == 2

    shutil.rmtree(folder / "resume")
    assert "done" in go("--total-timesteps", "16", "--eval-episodes", "2")
    assert results(folder)["weights"] == before["weights"]
    for video in (results(folder)["eval"]["video"], adapted()["eval"]["video"]):
        assert len(video["returns"]) == 2 and video["clips_id"] != before["eval"]["video"]["clips_id"]

    (out := tmp_path / "report").mkdir()
    (out / "report.md").write_text("![gone](old.png)")
    (out / "old.png").touch()
    report.main(tmp_path, out)
    linked = set(re.findall(r"\]\((.*)\)", (out / "report.md").read_text("utf-8")))
    assert linked == {plot.name for plot in out.glob("*.png")}
    assert {"mssa-learning-cartpole-balance.png", "mssa-video_hard-against-tau-cartpole-balance.png"} < linked


@contextmanager
def stop_a_sweep(out, number, *more):
    """Signal the sweep alone, at the end of the block. Its run saves only at its start and when it is stopped."""
    flags = [*MSSA, *FOREVER, "--checkpoint-seconds", "1000"]
    command = [sys.executable, sweep.__file__, *options(out, "mssa", *more), "--", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.send_signal(number)
        assert "same command goes on" in finish(process, 128 + number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_which_saves(tmp_path, number):
    folder = tmp_path / "cartpole-balance" / "mssa" / "1"
    with stop_a_sweep(tmp_path, number):
        wait_until(lambda: any(b"episodic_return" in path.read_bytes() for path in folder.glob("events.*")))
    assert checkpoint(folder)["step"] > 0 and not (folder.with_name("2") / "log.txt").read_text()
    mssa_sac.claim(folder)  # no process holds it


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """One node on the loopback interface. Its `sitecustomize` notes which GPUs each script may see."""
    ray_folder = tempfile.gettempdir()  # a socket's path must be short
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if os.path.basename(sys.orig_argv[1]) in ('mssa_sac.py', 'unreal_a3c.py'):\n"
        f"    open({str(tmp_path / 'gpus')!r}, 'w').write(repr(os.getenv('CUDA_VISIBLE_DEVICES')))\n"
    )
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback alone, on any system
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # where the node keeps a run
    monkeypatch.setenv("RAY_TMPDIR", ray_folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(TESTS), str(tmp_path)]))
    import ray
    from ray.cluster_utils import Cluster

    # Ray's API server asks cloud metadata services where it runs, even with usage statistics off.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    (cluster := Cluster()).add_node(num_cpus=1, include_dashboard=False)
    yield ["--ray", cluster.address, "--cpus", "1", "--seeds", "1"]
    ray.shutdown()
    cluster.shutdown()


def test_a_sweep_on_a_cluster_resumes_there_without_a_gpu_and_stops_on_a_signal(cluster, tmp_path):
    shutil.copytree(TESTS / "fixtures" / "unreal_a3c_v1", cut := tmp_path / "doom_basic" / "unreal" / "1")
    before, flags = results(cut), [*UNREAL, "--hidden-size=2", "--total-timesteps=400", "--exp-name=unreal_a3c"]
    flags.append("--no-center-frames")  # the changelog's step for a sweep that version 0.1.0 began
    sweep.main(
        [*"--script unreal --envs doom/basic --variants unreal --out".split(), str(tmp_path), *cluster, "--", *flags]
    )
    assert results(cut)["step"] >= 400 and results(cut)["curve"][: len(before["curve"])] == before["curve"]
    assert (tmp_path / "gpus").read_text() == "''"

    with stop_a_sweep(tmp_path, signal.SIGTERM, *cluster):
        wait_until(lambda: any(tmp_path.glob("tmp*/run/events.*")))
    assert checkpoint(tmp_path / "cartpole-balance" / "mssa" / "1")["script"] == "mssa_sac"  # it came back

    with stop_a_sweep(tmp_path / "waiting", signal.SIGINT, *cluster, "--gpus", "1") as process:  # no node has one
        next(line for line in process.stdout if line.startswith("runs to do"))
