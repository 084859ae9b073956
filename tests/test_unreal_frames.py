"""What UNREAL makes of an environment's pictures, and its use of DeepMind Lab's interface."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from stand_ins import Still

import unreal_a3c as u

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")  # Gymnasium's advice on unusual spaces
PICTURE = np.random.default_rng(0).integers(256, size=(84, 84, 3), dtype=np.uint8)
GRAY = PICTURE[:, :, :1].repeat(3, axis=2)


@pytest.fixture
def seen(monkeypatch):
    """The frame that the agent gets of an image."""

    def seen(image, low, high):
        monkeypatch.setitem(
            gym.registry, "Still-v0", gym.envs.registration.EnvSpec("Still-v0", lambda: Still(image, low, high))
        )
        return u.make_env("Still-v0").reset(0)

    return seen


@pytest.mark.parametrize(
    ("image", "low", "high", "expected"),
    [
        (PICTURE, 0, 255, PICTURE),
        (PICTURE.transpose(2, 0, 1), 0, 255, PICTURE),
        (GRAY[:, :, 0], 0, 255, GRAY),
        (GRAY[None, :, :, 0], 0, 255, GRAY),
        (np.float32(PICTURE / 255), 0, 1, PICTURE),
        (np.float32(PICTURE / 127.5 - 1), -1, 1, PICTURE),
        (np.uint16(PICTURE) * 257, 0, 65535, PICTURE),
        (PICTURE // 128, 0, 1, PICTURE // 128 * 255),
        (PICTURE * [1.0, 2, 100], np.zeros((84, 84, 3)), np.full((84, 84, 3), [255.0, 510, 25500]), PICTURE),
    ],
    ids=["rgb", "planar", "gray", "planar gray", "floats", "signed", "16 bits", "one bit", "bounds of each channel"],
)
def test_a_picture_keeps_every_level(seen, image, low, high, expected):
    np.testing.assert_array_equal(seen(image, low, high), expected, strict=True)


@pytest.mark.parametrize("shape", [(840, 840), (20, 840), (840, 20)])
def test_shrinking_skips_no_pixel(seen, shape):
    image = np.zeros(shape, np.uint8)
    (image if shape[0] > 84 else image.T)[::10] = 250  # one bright line in ten
    assert (seen(image, 0, 255) == 25).all()


@pytest.mark.parametrize(
    ("image", "high", "message"),
    [
        (np.zeros((4, 84, 84), np.uint8), 255, "not one gray or RGB frame"),
        (np.zeros((84, 84, 4), np.uint8), 255, "not one gray or RGB frame"),
        (np.zeros((3, 84, 84, 3), np.uint8), 255, "not one gray or RGB frame"),
        (np.float32(PICTURE / 255), 255, "nearly flat"),
        (PICTURE // 128, 255, "nearly flat"),
        (np.float32(PICTURE), 1, "leaves its space's bounds"),
        (np.float32(PICTURE), np.inf, "bounded image"),
    ],
    ids=["gray stack", "four channels", "colour stack", "floats under 255", "bits under 255", "overflow", "unbounded"],
)
def test_a_picture_that_would_lose_something_is_refused(seen, image, high, message):
    with pytest.raises(SystemExit, match=f"--env Still-v0.*{message}"):
        seen(image, 0, high)


def test_lab_keeps_to_its_contract():
    (env := u.make_env("dmlab/nav_maze_static_01")).reset(0)
    outcomes = [env.step(action % 9) for action in range(10)]
    assert [(outcome.score, outcome.terminated) for outcome in outcomes] == [(0, False)] * 9 + [(10, True)]
    assert len(env.lab.actions) == 9 and {(20, 0, 0, 1, 0, 0, 0), (0, 0, 0, 0, 1, 0, 0)} < env.lab.actions


def test_a_lab_that_cannot_be_imported_says_why(monkeypatch, tmp_path):
    (tmp_path / "deepmind_lab.py").write_text("import a_module_that_python_dropped")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deepmind_lab", raising=False)
    with pytest.raises(SystemExit, match="built from source.*a_module_that_python_dropped"):
        u.make_env("dmlab/lt_chasm")
