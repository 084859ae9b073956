"""What both scripts do for a run: its folder, its scores, and the ways in which it can be cut short."""

import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import (
    COUNTER,
    FOREVER,
    MSSA,
    TESTS,
    checkpoint,
    curve,
    events,
    finish,
    results,
    run,
    wait_for_step,
    wait_until,
)

import mssa_sac
import unreal_a3c

BOTH = pytest.mark.parametrize(("script", "flags"), [(mssa_sac, MSSA), (unreal_a3c, COUNTER)], ids=["mssa", "unreal"])


@BOTH
def test_a_full_disk_keeps_the_checkpoint_and_resuming_doubles_no_point(start, tmp_path, script, flags):
    run(script, *flags, "--total-timesteps", 20, "--run-dir", folder := tmp_path / "run")
    before = (folder / "checkpoint.pt").read_bytes()

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, len(before) // 2))

    output = finish(start(script, "--resume", folder, "--total-timesteps", 90, preexec_fn=fill_disk), code=1)
    assert "cannot write" in output and "Traceback" not in output
    assert (folder / "checkpoint.pt").read_bytes() == before
    run(script, "--resume", folder, "--total-timesteps", 90)
    steps = [step for step, _ in curve(folder)]
    assert steps == sorted(set(steps)) == [step for step, _ in results(folder)["curve"]]


@BOTH
def test_one_writer_for_a_run_folder(start, tmp_path, script, flags):
    process = start(script, *flags, "--run-dir", folder := tmp_path / "run", *FOREVER)
    wait_for_step(folder, 1)
    with pytest.raises(SystemExit, match="in use by another process"):
        run(script, "--resume", folder)
    process.terminate()
    finish(process, 143)
    with pytest.raises(SystemExit, match="already holds a run"):
        run(script, *flags, "--run-dir", folder)


@BOTH
def test_a_closed_pipe_stops_nothing_and_a_closed_terminal_saves(start, tmp_path, script, flags):
    process = start(script, *flags, "--total-timesteps", 10**8, "--run-dir", folder := tmp_path / "run")
    process.stdout.close()
    wait_until(lambda: folder.exists() and "charts/episodic_return" in events(folder).Tags()["scalars"])
    assert checkpoint(folder)["step"] == 0
    process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=300) == 129 and checkpoint(folder)["step"] > 0


@BOTH
def test_a_run_outside_the_main_thread(tmp_path, script, flags):
    with ThreadPoolExecutor() as pool:
        pool.submit(run, script, *flags, "--total-timesteps", 20, "--eval-episodes", 1, "--run-dir", tmp_path).result()
    assert len(results(tmp_path)["eval"]["train"]["returns"]) == 1


@BOTH
def test_a_resumed_run_is_the_same_run_in_weights_and_biases(tmp_path, monkeypatch, script, flags):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(__spec__=True))
    run(script, *flags, "--total-timesteps", 20, "--track", "--exp-name", "mine", "--run-dir", tmp_path / "1")
    run(script, "--resume", tmp_path / "1", "--total-timesteps", 90)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow" and first["name"].endswith("__mine__1")


@pytest.mark.parametrize("script", [mssa_sac, unreal_a3c], ids=["mssa", "unreal"])
def test_runs_of_format_1_open_whole_and_resume(tmp_path, script):
    folder = Path(shutil.copytree(TESTS / "fixtures" / f"{script.__name__}_v1", tmp_path / "run"))
    before = results(folder)
    old = before["eval"]["train"]
    run(script, "--eval", folder / "checkpoint.pt", "--eval-episodes", len(old["returns"]))
    after = results(folder)
    assert after["eval"]["train"]["returns"] == pytest.approx(old["returns"], rel=0.05)  # it was made on another CPU
    assert all(after[key] == before[key] for key in before.keys() - {"eval", "settings", "format_version"})
    run(script, "--resume", folder, "--total-timesteps", before["step"] + 10, "--eval-episodes", 0)
    assert results(folder)["step"] >= before["step"] + 10 and results(folder)["eval"] == {}
    assert any(old.items() <= score.items() for score in results(folder)["history"])
