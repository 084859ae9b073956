"""UNREAL's simulators, and the input that it refuses."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import vizdoom
from support import TESTS

import unreal_a3c as u

UNPLAYABLE = {"cig", "multi", "multi_duel", "doom", "doom2", "oblige"}
SCENARIOS = sorted({path.stem for path in Path(vizdoom.scenarios_path).glob("*.cfg")} - UNPLAYABLE)


def episode(env, policy, seed=0):
    env.reset(seed)
    outcomes = [env.step(policy())]
    while not (outcomes[-1].terminated or outcomes[-1].truncated):
        outcomes.append(env.step(policy()))
    return outcomes


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_single_player_scenario_plays_and_leaves_no_file(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(u.make_env(f"doom/{scenario}")) as env:
        first = env.reset(0)
        assert first.shape == (84, 84, 3) and first.std() > 5
        assert any((env.step(action).frame != first).any() for action in range(env.num_actions))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scenario", ["basic", "health_gathering", "my_way_home", "take_cover"])
def test_doom_reports_the_scenarios_own_score(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    game = vizdoom.DoomGame()
    game.load_config(f"{vizdoom.scenarios_path}/{scenario}.cfg")
    game.set_config({"window_visible": False, "screen_resolution": vizdoom.RES_160X120})
    game.init()
    with closing(game), closing(u.make_env(f"doom/{scenario}")) as env:
        for seed in range(2):
            actions = np.random.default_rng(seed).integers(env.num_actions, size=2000).tolist()
            outcomes = episode(env, iter(actions).__next__, seed)
            game.set_seed(seed)
            game.new_episode()
            for action in actions[: len(outcomes)]:
                assert not game.is_episode_finished()
                game.make_action(np.eye(env.num_actions)[action], 4)
            assert game.is_episode_finished()
            assert sum(outcome.score for outcome in outcomes) == pytest.approx(game.get_total_reward())


def test_a_doom_timeout_is_no_terminal_and_has_a_picture():
    with closing(u.make_env("doom/my_way_home")) as env:
        outcomes = episode(env, lambda: 0)
    assert (len(outcomes), outcomes[-1].terminated, outcomes[-1].truncated) == (525, False, True)
    assert outcomes[-1].frame.mean() > 10 and (outcomes[-1].frame != outcomes[-2].frame).any()
    assert {outcome.reward for outcome in outcomes} == {0}  # no living reward


def test_health_gathering_trains_on_medkits_and_death():
    rng = np.random.default_rng(0)
    with closing(u.make_env("Doom/Health-Gathering")) as env:
        episodes = [episode(env, lambda: int(rng.integers(3)), seed) for seed in range(4)]
    assert all(outcomes[-1].terminated and outcomes[-1].reward == -1 for outcomes in episodes)
    assert {outcome.reward for outcomes in episodes for outcome in outcomes[:-1]} == {0, 1}


@pytest.mark.parametrize("name", ["ale/pong-v5", "ale_py:ALE/Pong-v5", "PongNoFrameskip-v4", "ALE/Backgammon-v5"])
def test_atari_repeats_an_action_four_times_in_colour(name):
    with closing(u.make_env(name)) as env:
        env.reset(0)
        before = env.env.unwrapped.ale.getEpisodeFrameNumber()
        frame = env.step(0).frame
        assert env.env.unwrapped.ale.getEpisodeFrameNumber() - before == 4
    assert env.repeat == 4 and frame.shape == (84, 84, 3)
    assert (frame[..., 0] != frame[..., 2]).any()


def test_dm_control_actions_and_time_limit():
    with closing(u.make_env("dm_control/Point_Mass-easy-v0")) as env:
        assert {tuple(control) for control in env.controls} == {(a, b) for a in (-1, 0, 1) for b in (-1, 0, 1)}
        env.sim._step_limit = 12
        outcomes = episode(env, lambda: 0)
    assert (len(outcomes), outcomes[-1].terminated, outcomes[-1].truncated) == (3, False, True)


def first_frame(*options):
    with closing(u.make_env("dm_control/cartpole-balance", *options)) as env:
        return env.reset(0).astype(int)


def test_a_coarse_frame_is_within_one_level_of_the_full_one_on_average():
    assert 0 < np.abs(first_frame(True) - first_frame()).mean() < 1


def test_an_older_run_keeps_its_full_frames(tmp_path):
    saved = torch.load(TESTS / "fixtures/unreal_a3c_v1/checkpoint.pt", weights_only=True)
    saved["args"]["env"] = "dm_control/cartpole-balance"
    torch.save(saved, tmp_path / "checkpoint.pt")
    for flag in ("--resume", "--eval"):
        assert u.parse_args([flag, str(tmp_path)])[0].coarse_render is False
    assert u.parse_args(["--env", "dm_control/cartpole-balance"])[0].coarse_render is True


@pytest.fixture
def own_scenario(tmp_path, monkeypatch):
    """A copy of `basic` under other names, in a folder below the working one."""
    monkeypatch.chdir(tmp_path)
    (folder := Path("my maps")).mkdir()
    shutil.copy(Path(vizdoom.scenarios_path, "basic.wad"), folder / "mine.wad")
    text = Path(vizdoom.scenarios_path, "basic.cfg").read_text()
    (folder / "mine.cfg").write_text(text.replace("basic.wad", "mine.wad") + "\n")
    return folder / "mine.cfg"


def test_the_living_reward_of_a_last_short_action_is_no_event(own_scenario):
    own_scenario.write_text(own_scenario.read_text() + "living_reward = 1000")
    chance = np.random.default_rng(0)
    with closing(u.make_env(str(own_scenario))) as env:
        ends = [episode(env, lambda: chance.integers(3), seed)[-1] for seed in range(8)]
    kills = [end for end in ends if end.terminated]
    assert any(kill.score < 4000 for kill in kills) and all(100 <= kill.reward <= 106 for kill in kills)


def test_a_scenario_of_ones_own(own_scenario):
    with closing(u.make_env(str(own_scenario))) as mine, closing(u.make_env("doom/basic")) as bundled:
        first, second = (episode(env, lambda: 2) for env in (mine, bundled))
    assert mine.name == str(own_scenario.resolve())  # so a run opens from any working folder
    assert [outcome.score for outcome in first] == [outcome.score for outcome in second]
    assert (first[0].frame == second[0].frame).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("no_such_key = 1", "bad line"),
        ("doom_scenario_path = gone.wad", "gone.wad, which is missing"),
        ("doom_map = map77", "no MAP77"),
        ("available_buttons = { TURN_LEFT_RIGHT_DELTA }", "no on-off button"),
    ],
)
def test_a_faulty_scenario_is_refused(own_scenario, line, message):
    own_scenario.write_text(own_scenario.read_text() + line)
    with pytest.raises(SystemExit, match=f"--env .*mine.cfg.*{message}"):
        u.main(["--env", str(own_scenario)])
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env doom/health_gatering", "Nearest: doom/health_gathering"),
        ("--env ALE/Pnog-v5", "Nearest: .*ALE/Pong-v5"),
        ("--env doom/cig", "several players"),
        ("--env doom/doom2", "needs maps"),
        ("--env nowhere.cfg", "nowhere.cfg is missing"),
        ("--env CartPole-v1", "image observations"),
        ("--env Pendulum-v1", "discrete actions"),
        ("--env no_module:Thing-v0", "no_module"),
        ("--env dm_control/walker-walk", "6 actuators"),
        ("--workers 0", "--workers 0"),
        ("--buffer-size 10", "--buffer-size 10 must hold a sequence of 21"),
        ("--control feature --lambda-pc 0", "--control feature contradicts"),
    ],
)
def test_bad_input(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        u.main(flags.split())
    assert not list(tmp_path.iterdir())
