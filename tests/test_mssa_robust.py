"""What --robust adds: the distorted view, and the student that learns from it."""

import math
from dataclasses import replace

import pytest
import torch
from support import make_learner, part
from torch.nn.utils import parameters_to_vector
from torch.utils.flop_counter import FlopCounterMode

import mssa_sac as m

ARGS, STUDENTS = m.Args(**m.ROBUST), ("student", "average_student")


@pytest.fixture
def scene():
    """Stacks of an orange square that moves before a blue backdrop, and where the square is."""
    torch.manual_seed(0)
    square = torch.zeros(400, 3, 1, 16, 16, dtype=torch.bool)
    for t in range(3):
        square[:, t, :, 4:7, t : t + 3] = True
    orange, blue = torch.tensor([[200, 130, 70], [60, 90, 120]], dtype=torch.uint8)[..., None, None]
    return torch.where(square, orange, blue).flatten(1, 2), square.expand(-1, -1, 3, -1, -1).flatten(1, 2)


def test_no_distortion_is_the_identity(scene):
    assert m.distort(scene[0], m.Args()).equal(scene[0])


def test_one_colour_map_serves_a_whole_stack(scene):
    colors = m.distort(scene[0], replace(ARGS, texture_prob=0)).unflatten(1, (3, 3)).movedim(2, -1).flatten(1, 3)
    assert all(len(stack.unique(dim=0)) == 2 for stack in colors[:20])
    assert len(colors[:, 0].unique(dim=0)) > 390
    assert colors[:, 0, 2].float().std() == pytest.approx(75 * 0.5, rel=0.1)  # the backdrop takes the shift alone


def test_a_moving_texture_covers_the_backdrop_and_not_the_body(scene):
    obs, square = scene
    view = m.distort(obs, replace(ARGS, color_std=0))
    assert view[square].equal(obs[square])
    covered = (view != obs).flatten(1).any(1)
    assert covered.float().mean() == pytest.approx(0.75 * (1 - 140 * 9 / 256 / 64), abs=0.07)  # and a wide enough key
    assert (view[covered, :3, 8:] != view[covered, 3:6, 8:]).flatten(1).any(1).float().mean() > 0.8  # 8 in 9 move


def test_student_loss(monkeypatch):
    """Of 16 stacks the student sees 8, and of those 2 as they are."""
    learner = make_learner(**m.ROBUST)
    agent, batch = learner.agent, learner.replay.sample()
    obs = m.center_crop(batch.obs, 16)
    monkeypatch.setattr(m, "random_crop", m.center_crop)
    monkeypatch.setattr(m, "distort", lambda obs, args: 255 - obs)
    teacher = agent.actor(agent.encoder.convs(agent.encoder.shared(obs)))[0]
    errors = [agent.student(obs[None, i] if i < 2 else 255 - obs[None, i])[0] - teacher[i] for i in range(8)]
    expected = sum(error.square().sum() for error in errors) / (8 * 2)
    torch.testing.assert_close(m.student_loss(agent, batch), expected)


def test_a_student_changes_nothing_in_the_rest_of_the_agent():
    weights = []
    for flags in ({}, m.ROBUST):
        learner = make_learner(**flags)
        for _ in range(4):
            learner.update()
        weights.append(learner.agent.state_dict())
    plain, robust = weights
    assert {part(name) for name in robust.keys() - plain.keys()} == set(STUDENTS)
    assert all(plain[name].equal(robust[name]) for name in plain)


def test_the_student_learns_and_its_average_follows():
    learner = make_learner(**m.ROBUST)
    start = parameters_to_vector(learner.agent.student.parameters())
    learner.update()
    student, average = (parameters_to_vector(getattr(learner.agent, n).parameters()) for n in STUDENTS)
    assert not student.equal(start)
    torch.testing.assert_close(average, 0.99 * start + 0.01 * student, atol=1e-7, rtol=1e-6)


def test_the_actor_explores_and_the_average_student_is_tested():
    agent, obs = make_learner(**m.ROBUST).agent, torch.zeros(1, 9, 20, 20, dtype=torch.uint8)
    for actor, mean in ((agent.actor, 0.5), (agent.student[2], 0.0), (agent.average_student[2], -0.5)):
        actor.head.out.weight.data.zero_()
        actor.head.out.bias.data = torch.tensor([mean, mean, -9, -9])  # the least noise
    assert agent.act(obs, explore=True)[0].tolist() == pytest.approx([math.tanh(0.5)] * 2, abs=1e-3)
    assert agent.act(obs)[0].tolist() == pytest.approx([math.tanh(-0.5)] * 2)


def test_an_action_takes_the_same_arithmetic():
    counts = []
    for flags in ({}, m.ROBUST):
        agent = make_learner(**flags).agent
        with FlopCounterMode(display=False) as counter:
            agent.act(torch.zeros(1, 9, 20, 20, dtype=torch.uint8))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("preset", m.PRESETS)
def test_robust_is_one_switch_that_flags_override(preset):
    plain, robust, ablated = (
        m.parse_args(["--preset", preset, *flags.split()])[0] for flags in ("", "--robust", "--color-std 0 --robust")
    )
    assert (plain.color_std, plain.texture_prob) == (0, 0)
    assert robust == replace(plain, robust=True, color_std=0.5, texture_prob=0.75)
    assert ablated == replace(robust, color_std=0)
    assert m.Args(preset=preset, robust=True) == robust
    with pytest.raises(SystemExit, match="--robust has all its parts at 0"):
        m.check_settings(replace(plain, robust=True))
