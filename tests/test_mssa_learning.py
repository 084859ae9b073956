"""MSSA's losses against values worked out by hand, and who updates what."""

import copy
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support import TINY, make_learner, part
from torch import tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import mssa_sac as m

TASKS = {"rotation": "lambda_rot", "inverse": "lambda_inv", "curl": "lambda_curl"}
NO_TASKS = dict.fromkeys(TASKS.values(), 0.0)


def gradient(loss, module):
    grads = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([g.flatten() for g in grads])


def test_rotation_loss():
    logits = tensor([[1.0, 1, 1, 1], [1, 2, 3, 4]]).log()  # softmax gives 1/4 and, for the third class, 3/10
    assert m.rotation_loss(logits, tensor([0, 2])) == pytest.approx(-(math.log(1 / 4) + math.log(3 / 10)) / 2)


def test_inverse_dynamics_loss():
    loss = m.inverse_dynamics_loss(tensor([[0.0, 0], [1, 1]]), tensor([[1.0, -1], [0.5, 1]]))
    assert loss == pytest.approx((0.5 * (1 + 1) + 0.5 * 0.25) / 2)


def test_curl_loss():
    query, key, weight = tensor([[1.0, 0], [0, 2]]), tensor([[1.0, 1], [0, 1]]), tensor([[1.0, 2], [0, 3]])
    # qᵀWk is 3 and 2 for the first query, 6 and 6 for the second
    expected = -(math.log(math.exp(3) / (math.exp(3) + math.exp(2))) + math.log(1 / 2)) / 2
    assert m.curl_loss(query, key, weight) == pytest.approx(expected)


def test_sac_losses():
    q, log_prob, alpha = tensor([[1.0, 5], [2, 3]]), tensor([-1.0, 2]), tensor(0.5)
    target = m.soft_target(tensor([1.0, 0]), tensor([0.9, 0.5]), q, log_prob, alpha)
    assert target.tolist() == pytest.approx([1 + 0.9 * (1 + 0.5), 0.5 * (3 - 1)])
    assert m.critic_loss(q, tensor([2.0, 1])) == pytest.approx((1 + 16) / 4 + (0 + 4) / 4)
    assert m.actor_loss(q, log_prob, alpha) == pytest.approx(((-0.5 - 1) + (1 - 3)) / 2)
    assert m.temperature_loss(alpha, log_prob, target_entropy=-2) == pytest.approx(0.5 * (-0.5 + 2))


def test_log_prob_is_the_squashed_gaussians():
    actor = make_learner().agent.actor.double()
    actor.projection = torch.nn.Identity()
    actor.head.forward = lambda x: x
    action, log_prob = actor(tensor([[0.3, -1.0, 0.5, 0.2]]).double(), explore=True)
    std = (-10 + (tensor([0.5, 0.2]).double().tanh() + 1) / 2 * 12).exp()
    expected = TransformedDistribution(Normal(tensor([0.3, -1.0]).double(), std), TanhTransform()).log_prob(action)
    assert log_prob.item() == pytest.approx(expected.sum().item(), rel=1e-5)


@pytest.mark.parametrize(("crop", "strided", "shape"), [(44, 2, (32, 8, 8)), (46, 2, (32, 8, 8)), (47, 3, (32, 5, 5))])
def test_strides_halve_the_side_and_double_the_filters(crop, strided, shape):
    encoder = m.Encoder(m.Args(crop_size=crop, conv_layers=3, shared_layers=3, strided_layers=strided))
    obs = torch.zeros(1, 9, crop, crop, dtype=torch.uint8)
    assert encoder.shared(obs).shape[1:] == shape and encoder(obs).shape == (1, 100)
    assert encoder.shared.convs[0].out_channels == {2: 16, 3: 8}[strided]


def test_shapes_at_the_papers_size():
    agent, obs = m.Agent(m.Args(), 6), torch.zeros(2, 9, 100, 100, dtype=torch.uint8)
    shared = agent.encoder.shared(m.augment(obs, m.Args()))
    assert shared.shape == (2, 32, 27, 27)
    assert agent.encoder.convs(shared).shape == (2, 32, 21, 21)
    assert agent.task_branch(shared).shape == (2, 100)
    assert agent.act(obs).shape == (2, 6)
    kernels = [layer.weight for layer in agent.encoder.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert len(kernels) == 11
    centre = kernels[1][:, :, 1, 1]
    assert kernels[1].count_nonzero() == centre.numel()
    torch.testing.assert_close(centre @ centre.T, 2 * torch.eye(32), atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", ["joint", "separate"])
@pytest.mark.parametrize(
    ("loss", "parts"),
    [
        ("critic", {"encoder.shared", "encoder.convs", "encoder.projection", "critics"}),
        ("actor", {"actor"}),
        ("temperature", {"log_alpha"}),
        ("rotation", {"encoder.shared", "task_branch", "rotation_head"}),
        ("inverse", {"encoder.shared", "task_branch", "inverse_head"}),
        ("curl", {"encoder.shared", "encoder.convs", "encoder.projection", "curl_weight"}),
    ],
)
def test_which_loss_moves_which_parameters(monkeypatch, loss, parts, mode):
    learner, compute = make_learner(lambda_mode=mode), m.compute_losses
    monkeypatch.setattr(m, "follow", lambda *_: None)
    monkeypatch.setattr(m, "compute_losses", lambda *a: {k: v * (k == loss) for k, v in compute(*a).items()})
    before = copy.deepcopy(learner.agent.state_dict())
    learner.update()
    moved = {name for name, p in learner.agent.named_parameters() if not p.equal(before[name])}
    assert moved == {name for name in before if part(name) in parts}
    assert all(p.grad is None for p in learner.agent.target_encoder.parameters())


def test_joint_gradient_is_equation_9():
    learner = make_learner(lambda_rot=0.5, lambda_inv=0.25, lambda_curl=0.125, frozen=True)
    agent, batch = learner.agent, learner.replay.sample()
    torch.manual_seed(0)
    plain = m.compute_losses(agent, batch)
    total = plain["critic"] + 0.5 * plain["rotation"] + 0.25 * plain["inverse"] + 0.125 * plain["curl"]
    expected = {
        agent.encoder: gradient(total, agent.encoder),
        agent.task_branch: gradient(plain["rotation"] + plain["inverse"], agent.task_branch),
        agent.rotation_head: gradient(plain["rotation"], agent.rotation_head),
        agent.critics: gradient(plain["critic"], agent.critics),
        agent.actor: gradient(plain["actor"], agent.actor),
    }
    torch.manual_seed(0)
    m.update(agent, learner.adams, batch, critics_only=False)
    for module, grads in expected.items():
        torch.testing.assert_close(torch.cat([p.grad.flatten() for p in module.parameters()]), grads)


@pytest.mark.parametrize("task", TASKS)
def test_separate_lambda_is_a_step_size(task):
    """Adam's first step moves a weight by its step size, so another λ moves it by the difference."""
    kernels = []
    for rate in (1e-3, 4e-3):
        learner = make_learner(lambda_mode="separate", **{TASKS[task]: rate})
        learner.update()
        kernels.append(learner.agent.encoder.shared.convs[0].weight.detach())
    assert (kernels[1] - kernels[0]).abs().median() == pytest.approx(3e-3, rel=1e-2)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_a_small_lambda_survives_rounding(monkeypatch, task, bf16):
    """Doubling λ from 1e-3 adds to F's gradient a thousandth of what λ = 1 adds."""
    monkeypatch.setattr(m, "has_bf16", lambda device: bf16)
    grads = []
    for weight in (1e-3, 2e-3, 1.001):
        learner = make_learner(accelerate=True, **NO_TASKS | {TASKS[task]: weight})
        learner.update()
        grads.append(learner.agent.encoder.shared.convs[0].weight.grad)
    small, large = grads[1] - grads[0], grads[2] - grads[0]
    assert (1000 * small - large).norm() < 0.05 * large.norm()


@pytest.mark.parametrize("mode", ["joint", "separate"])
@pytest.mark.parametrize("task", TASKS)
def test_lambda_changes_the_weights_and_zero_switches_off(mode, task):
    learners = []
    for weight in (1e-3, 1e-2):
        learners.append(make_learner(lambda_mode=mode, **{TASKS[task]: weight}))
        for _ in range(3):
            learners[-1].update()
    assert not torch.equal(*(learner.agent.encoder.shared.convs[0].weight for learner in learners))
    losses = make_learner(lambda_mode=mode, **{TASKS[task]: 0}).update()
    assert set(losses) == {"critic", "actor", "temperature", *TASKS} - {task}


def test_schedule_and_targets():
    learner = make_learner()
    agent, before = learner.agent, copy.deepcopy(learner.agent)
    assert len(learner.update()) == 6
    for online, target, tau in (("encoder", "target_encoder", 0.05), ("critics", "target_critics", 0.01)):
        modules = getattr(before, target), getattr(agent, online), getattr(agent, target)
        for old, new, followed in zip(*(module.parameters() for module in modules), strict=True):
            torch.testing.assert_close(followed, (1 - tau) * old + tau * new)
    before = copy.deepcopy(agent.state_dict())
    assert set(learner.update()) == {"critic"}
    moved = {part(name) for name, p in agent.state_dict().items() if not p.equal(before[name])}
    assert moved == {"encoder.shared", "encoder.convs", "encoder.projection", "critics"}


def test_a_task_without_a_lambda_is_an_error(monkeypatch):
    compute = m.compute_losses
    monkeypatch.setattr(m, "compute_losses", lambda *a: (losses := compute(*a)) | {"fourth": losses["curl"]})
    for mode in ("joint", "separate"):
        with pytest.raises(KeyError, match="fourth"):
            make_learner(lambda_mode=mode).update()


def test_a_terminal_is_worth_its_reward_alone():
    learner = make_learner()
    agent, batch = learner.agent, learner.replay.sample()
    for head in agent.critics.heads:  # so that Q is 3, whatever the target networks say
        head.out.weight.data.zero_()
        head.out.bias.data.fill_(3)
    batch = batch._replace(reward=torch.ones(16), discount=torch.zeros(16))
    assert m.compute_losses(agent, batch)["critic"].item() == pytest.approx(2 * 0.5 * (3 - 1) ** 2)


def test_gradient_shares_and_accuracies(monkeypatch):
    """Losses that are linear in one weight of F have gradients of a known length."""
    learner = make_learner(lambda_rot=0.5, lambda_inv=0.25, lambda_curl=0.1)
    ones = sum(p.flatten()[0] for p in learner.agent.encoder.shared.parameters())
    slopes = {"critic": 5, "rotation": -6, "inverse": 4, "curl": 10}
    monkeypatch.setattr(m, "compute_losses", lambda *_: {name: slope * ones for name, slope in slopes.items()})
    learner.agent.rotation_head.out.bias.data[2] = 1e6  # always 180°, which is right for a quarter of the batch
    learner.agent.curl_weight.data.zero_()  # always the first key, which is right for one query
    before = torch.get_rng_state()
    shares = {"critic": 0.5, "rotation": 0.3, "inverse": 0.1, "curl": 0.1}
    expected = {f"gradient_share/{name}": share for name, share in shares.items()}
    assert m.diagnose(learner) == pytest.approx(expected | {"accuracy/rotation": 1 / 4, "accuracy/curl": 1 / 16})
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("flags", [{}, m.ROBUST])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.2)])
def test_fast_path_computes_what_the_plain_one_does(monkeypatch, bf16, tolerance, flags):
    monkeypatch.setattr(m, "has_bf16", lambda device: bf16)
    results = []
    for fast in (False, True):
        learner = make_learner(batch_size=64, frozen=True, accelerate=fast, **flags)
        learner.update_critics()
        results.append((learner.update_all(), {n: p.grad for n, p in learner.agent.named_parameters()}))
    (plain_losses, plain_grads), (losses, grads) = results
    torch.testing.assert_close(losses, plain_losses, rtol=tolerance / 5, atol=tolerance / 20)
    for name, expected in plain_grads.items():
        if expected is not None:
            assert (grads[name] - expected).norm() <= tolerance * expected.norm(), name


def test_frame_differences():
    extractor = m.Extractor(replace(TINY, frame_differences=True))
    extractor.convs = m.Trunk()
    stack = tensor([0, 0, 0, 51, 0, 0, 255, 0, 0], dtype=torch.uint8).view(1, 9, 1, 1)  # red, in three frames
    assert extractor(stack)[0, ::3].flatten().tolist() == pytest.approx([2 * 0.2, 2 * 0.8, 2 * (1 - 0.5)])


@pytest.mark.parametrize("flags", [{}, {"lambda_mode": "separate"}, m.ROBUST])
def test_update_never_reads_a_value_on_the_host(flags):
    """Meta tensors have no data, so a synchronisation or a data-dependent shape would raise."""
    learner = m.Learner(replace(TINY, **flags), 2, 250, torch.device("meta"))
    learner.adams.update(dict.fromkeys(learner.adams, Mock()))
    losses = learner.update()
    assert len(losses) == 6 + ("robust" in flags) and all(loss.is_meta for loss in losses.values())
    assert learner.act().shape == (2,)
