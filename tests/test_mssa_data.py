"""MSSA's replay, augmentations, frames and colours."""

import colorsys
import random

import numpy as np
import pytest
import torch
from support import write_clip

import mssa_sac as m


@pytest.mark.parametrize(("capacity", "horizon", "n_step"), [(7, 4, 1), (8, 4, 3), (5, 1, 2), (3, 10, 5), (1, 9, 1)])
@pytest.mark.parametrize("death_rate", [0, 0.4])
def test_replay_matches_a_list(capacity, horizon, n_step, death_rate):
    torch.manual_seed(0)
    args = m.Args(buffer_size=capacity, n_step=n_step, render_size=1, batch_size=200, gamma=0.5)
    replay, history, chance = m.Replay(args, 1, horizon, torch.device("cpu")), [], random.Random(0).random

    def compare():
        batch = replay.sample()
        drawn = sorted(set(batch.action.flatten().tolist()))
        assert drawn == list(range(len(history))[-len(drawn) :])  # the newest transitions, with no gap
        assert min(len(history), capacity // 2 if death_rate else capacity) <= len(drawn) <= capacity
        for step in drawn:
            obs, _, reward, discount, next_obs = (field[batch.action[:, 0] == step][0] for field in batch)
            ahead = [t for t in history[int(step) :][:n_step] if t["episode"] == history[int(step)]["episode"]]
            assert obs.flatten()[::3].tolist() == ahead[0]["obs"]
            assert next_obs.flatten()[::3].tolist() == ahead[-1]["next"]
            assert reward == sum(0.5**k * t["reward"] for k, t in enumerate(ahead))
            assert discount == (0 if ahead[-1]["terminal"] else 0.5 ** len(ahead))  # a time limit bootstraps

    for episode in range(12):
        stack = [replay.rows] * 3
        replay.add(m.Row(replay.rows))
        if history:
            compare()
        for age in range(1, horizon + 1):
            assert replay.newest().flatten()[::3].tolist() == stack
            obs, stack, terminal = stack, [*stack[1:], replay.rows], chance() < death_rate
            replay.add(m.Row(stack[-1], len(history), stack[-1], terminal, age))
            history.append({"episode": episode, "obs": obs, "next": stack, "reward": stack[-1], "terminal": terminal})
            compare()
            if terminal:
                break


def test_the_papers_replay_takes_at_most_3_3_gb():
    replay = m.Replay(m.Args(env="cartpole-balance"), 6, 125, torch.device("meta"))
    assert sum(column.nbytes for column in replay.ring) < 3.3e9


def test_crop_is_one_window_for_a_stack_and_reaches_every_corner():
    torch.manual_seed(0)
    obs, corners = torch.arange(9 * 25).view(1, 9, 5, 5).expand(200, -1, -1, -1), set()
    for crop in m.random_crop(obs, 3):
        top, left = divmod(int(crop[0, 0, 0]), 5)
        assert crop.equal(obs[0, :, top : top + 3, left : left + 3])
        corners.add((top, left))
    assert len(corners) == 9
    assert m.center_crop(obs, 3).equal(obs[..., 1:4, 1:4])


def test_grayscale_takes_whole_stacks():
    torch.manual_seed(0)
    pixels = [255, 0, 0, 0, 255, 0, 10, 20, 200]
    stacks = m.random_grayscale(torch.tensor(pixels, dtype=torch.uint8).repeat(2000, 1)[..., None, None], 0.3)
    rows = stacks.flatten(1).tolist()
    gray = rows.count([76] * 3 + [150] * 3 + [38] * 3)
    assert gray + rows.count(pixels) == 2000
    assert gray == pytest.approx(600, abs=60)


def test_rotation_labels():
    obs = torch.arange(6 * 9 * 16).view(6, 9, 4, 4)
    rotated, turns = m.rotate(obs)
    assert set(turns.tolist()) == {0, 1, 2, 3}
    for before, after, k in zip(obs, rotated, turns, strict=True):
        np.testing.assert_array_equal(after, np.rot90(before.numpy(), int(k), (1, 2)))


def test_chroma_key_matches_hsv():
    colors = np.random.default_rng(0).integers(256, size=(20_000, 3))
    hsv = np.array([colorsys.rgb_to_hsv(*(color / 255)) for color in colors]) * [360, 255, 255]
    margins = np.c_[hsv - [100, 80, 70], 185 - hsv[:, 0]].min(1)
    keyed = m.is_green(torch.tensor(colors.T[:, None], dtype=torch.uint8))[0].numpy()
    np.testing.assert_array_equal(keyed, margins > -1e-9)


@pytest.mark.parametrize(("mode", "std"), [("color_easy", 0.1), ("color_hard", 0.2)])
def test_palettes(mode, std):
    palette = m.PALETTES[mode]
    assert palette.shape == (100, 3, 3) and palette.min() >= 0 and palette.max() <= 1
    np.testing.assert_allclose(np.median(palette, 0), [[0.1, 0.2, 0.3], [0.7, 0.5, 0.3], [0.4, 0.6, 0.8]], atol=std / 2)
    assert palette[:, 1, 1].std() == pytest.approx(std, rel=0.2)


def test_frames_from_numpy_or_torch_in_either_order():
    picture = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    for given in (picture, picture[::-1].copy()[::-1], picture.transpose(2, 0, 1), torch.tensor(picture)):
        assert m.as_frame(given, 4)[:, 1, 2].tolist() == [18, 19, 20]


@pytest.mark.parametrize(
    ("frame", "message"),
    [(np.ones((3, 4, 4)), "uint8, not torch.float64"), (torch.ones(4, 4).byte(), "not .4, 4."),
     (torch.ones(4, 4, 4).byte(), "not .4, 4, 4."), (torch.ones(3, 5, 5).byte(), "--render-size is 4")],
)  # fmt: skip
def test_an_ambiguous_frame_is_refused(frame, message):
    with pytest.raises(SystemExit, match=message):
        m.as_frame(frame, 4)


def test_clips_play_in_natural_order(tmp_path):
    for name in ("video10.mp4", "video2.mp4", "video1.mp4"):
        (tmp_path / name).touch()
    assert [clip.stem for clip in m.find_clips(tmp_path)] == ["video1", "video2", "video10"]
    assert m.find_clips(tmp_path / "video2.mp4") == [tmp_path / "video2.mp4"]


def test_a_clip_plays_whatever_the_encoding_of_its_title(tmp_path):
    write_clip(path := tmp_path / "old.avi", [(255, 0, 0)] * 3)
    assert b"Lavf" in path.read_bytes()  # the tag that names the encoder
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert m.load_clip(path, length=9, size=8, zoom=1).shape == (3, 3, 8, 8)


def test_a_preset_in_python_is_the_command_lines():
    for env in ("walker-walk", "cartpole-balance"):
        assert m.Args(env=env, preset="quick") == m.parse_args(["--env", env, "--preset", "quick"])[0]
    args, _ = m.parse_args(["--batch_size", "128", "--preset", "quick"])
    assert (args.batch_size, args.render_size, args.eval_episodes) == (128, 48, 10)


@pytest.mark.parametrize(("capability", "chosen"), [((7, 0), "cpu"), ((7, 5), "cuda:0"), ((12, 1), "cuda:0")])
def test_auto_passes_over_a_card_without_kernels(monkeypatch, capability, chosen):
    card = {"is_available": True, "device_count": 1, "get_device_capability": capability, "set_device": None}
    for name, value in (card | {"get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert str(m.find_device("auto")) == chosen
