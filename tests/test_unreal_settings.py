"""UNREAL's defaults, which follow the host, the number of workers and the family of the environment."""

from types import SimpleNamespace

import pytest

import unreal_a3c as u


@pytest.mark.parametrize(
    ("workers", "num_envs", "rate"), [(1, 4, 5e-4), (2, 4, 5e-4), (4, 2, 3.54e-4), (8, 1, 2.5e-4), (32, 1, 1.25e-4)]
)
def test_more_workers_take_smaller_steps(workers, num_envs, rate):
    for args in (u.Args(workers=workers), u.parse_args(["--workers", str(workers)])[0]):
        assert (args.num_envs, args.learning_rate) == (num_envs, rate)


@pytest.mark.parametrize(
    ("env", "weight"),
    [("ALE/Pong-v5", 0.001), ("ale/pong_v5", 0.001), ("ale_py:PongNoFrameskip-v4", 0.001), ("doom/basic", 0.05)],
)
def test_each_family_has_its_weight_of_pixel_control(env, weight):
    assert u.Args(env=env).lambda_pc == weight


@pytest.mark.parametrize(
    ("flags", "centered"), [("", True), ("--env ALE/Pong-v5", False), ("--env ALE/Pong-v5 --center-frames", True)]
)
def test_frames_are_centered_except_on_atari(flags, centered):
    assert u.parse_args(flags.split())[0].center_frames is centered


@pytest.mark.parametrize(("env", "coarse"), [(" DM_Control/reacher-easy", True), ("doom/basic", False)])
def test_dm_control_alone_renders_coarsely(env, coarse):
    assert u.Args(env=env).coarse_render is coarse


def test_a_flag_overrides_a_default_that_follows():
    flags = "--env ALE/Pong-v5 --workers 16 --num-envs 8 --learning-rate 5e-4 --lambda-pc 0.05"
    args, _ = u.parse_args(flags.split())
    assert (args.num_envs, args.learning_rate, args.lambda_pc) == (8, 5e-4, 0.05)


def pretend(monkeypatch, cores=96, quota=96, memory=8e9, shared_memory=64 * 2**20):
    monkeypatch.setattr(u.os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(u, "host_limits", lambda: (memory, quota))
    monkeypatch.setattr(u.psutil, "disk_usage", lambda path: SimpleNamespace(free=shared_memory))


@pytest.mark.parametrize(("cores", "quota", "workers"), [(1, 96, 1), (3, 96, 3), (96, 1.5, 2), (96, 96, 8)])
def test_the_plain_command_fits_a_container(monkeypatch, cores, quota, workers):
    pretend(monkeypatch, cores, quota)
    assert (args := u.Args()).workers == workers
    u.check_room(args, num_actions=18, workers=workers)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [("--workers 64", "GB of memory; the limit is 8.00 GB"), ("--hidden-size 512", "/dev/shm; the limit is 0.07 GB")],
)
def test_asking_for_more_than_fits_names_the_limit(monkeypatch, tmp_path, flags, limit):
    pretend(monkeypatch)
    with pytest.raises(SystemExit, match=f"{flags}.*{limit}"):
        u.main([*flags.split(), "--run-dir", str(tmp_path / "run")])
    assert not list(tmp_path.iterdir())
