"""UNREAL's losses against known values, the paths of their gradients, and the traps that public versions fell into."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from support import TESTS
from torch import tensor

import unreal_a3c as u

ARGS = u.Args(env="stand_ins:Counter-v0", num_envs=2, num_steps=8, hidden_size=16, buffer_size=30, workers=1)
NO_TASKS = {"lambda_pc": 0, "lambda_rp": 0, "lambda_vr": 0}


def collect(steps=20, agent=None, **flags):
    """An agent, and the replay that it filled in the counter environment."""
    torch.manual_seed(0)
    args = replace(ARGS, **flags)
    agent, replay = agent or u.Agent(args, 2), u.Replay(args.replay_size, args.num_envs)
    actor = u.Actor([u.make_env(args.env) for _ in range(args.num_envs)], args.hidden_size, seed=[0])
    replay.add(actor.unroll(agent, steps))
    return args, agent, replay, actor


def newest(replay, args):
    return replay.sequences(args.num_steps + 1, newest=True, drawn=False)


def losses_of(args, agent, replay, target_cnn=None):
    target_cnn = target_cnn or copy.deepcopy(agent.cnn).requires_grad_(False)
    return u.compute_losses(agent, target_cnn, newest(replay, args), replay, args)[0]


def test_returns():
    rewards, discounts = tensor([1.0, 0, -1, 0, 1]), tensor([0.5, 0.9, 1, 0.5, 0.8])
    returns = u.n_step_returns(rewards, discounts, tensor([9.0] * 5 + [3]), torch.ones(5, dtype=bool))
    assert returns.tolist() == pytest.approx([1.315, 0.63, 0.7, 1.7, 3.4])


@pytest.mark.parametrize(("discounts", "expected"), [([0.9, 0.9, 0.9], 372.037522), ([0, 0.9, 0.9], 214.9762)])
def test_pixel_control_loss(discounts, expected):
    a, b, c, d = [1.0, 2, 3], [3, 4, 5], [5, 6, 7], [7, 8, 9]
    frames = tensor([[[a, b], [c, d]], [[d, a], [b, c]], [[c, d], [a, b]], [[b, c], [d, a]]])[:, None]
    rewards, valid = u.pixel_change(frames, cell=1), torch.ones(3, 1, dtype=bool)
    loss = u.q_learning_loss(frames.movedim(4, 2), tensor([[0], [1], [2]]), rewards, tensor(discounts)[:, None], valid)
    assert loss == pytest.approx(expected, rel=1e-6)


def test_pixel_change_is_the_mean_of_absolute_differences():
    frames = tensor([[[0, 1], [1, 0]], [[1, 0], [0, 1]]], dtype=torch.uint8)
    assert u.pixel_change(frames[:, None, :, :, None], cell=2).item() == 1
    frames = torch.randint(256, (2, 1, 80, 80, 3), dtype=torch.uint8)
    expected = (frames[1].float() - frames[0])[0, 8:12, 20:24].abs().mean()
    assert u.pixel_change(frames)[0, 0, 2, 5] == pytest.approx(expected)


def test_policy_value_and_prediction_losses():
    valid, logits = tensor([[True], [True], [False]]), tensor([[[1.0, 3]], [[1, 1]], [[1, 9]]]).log()
    loss = u.policy_loss(logits, tensor([[1], [0], [0]]), tensor([[2.0], [-1], [7]]), valid)
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75) + math.log(2)
    assert loss == pytest.approx(-2 * math.log(0.75) + math.log(0.5))
    assert u.entropy_loss(logits, valid) == pytest.approx(-entropy)
    assert u.squared_error(tensor([[1.0], [2], [3]]), tensor([[2.0], [0], [9]]), valid) == 0.5 * (1 + 4)
    loss = u.reward_prediction_loss(tensor([[1.0, 2, 5]] * 3).log(), tensor([-0.3, 0, 0.01]))
    assert loss == pytest.approx(-math.log(1 / 8 * 2 / 8 * 5 / 8) / 3)


def test_reconstruction_is_scaled_to_400_outputs():
    args, agent, replay, _ = collect(steps=3, num_steps=3, control="reconstruction", lambda_pc=1)
    for p in agent.control_head.parameters():
        p.data.zero_()
    expected = 400 * 0.5 * sum((t / 255) ** 2 for t in range(4))
    assert losses_of(args, agent, replay)["control"].item() == pytest.approx(expected, rel=1e-4)


def test_a3c_learns_from_the_rollout_and_the_tasks_from_the_replay():
    args, agent, replay, _ = collect()
    rollout = newest(replay, args)

    def losses(rollout):
        torch.manual_seed(0)
        return u.compute_losses(agent, agent.cnn, rollout, replay, args)[0]

    before, other_rollout = losses(rollout), losses(rollout._replace(frame=255 - rollout.frame))
    replay.ring.frame.bitwise_not_()
    other_replay = losses(rollout)
    assert {name for name in before if other_rollout[name] != before[name]} == {"policy", "entropy", "value"}
    assert {name for name in before if other_replay[name] != before[name]} == before.keys() - {
        "policy",
        "entropy",
        "value",
    }


@pytest.mark.parametrize(("guess", "accuracy"), [([9, 0, 0], 0), ([0, 9, 0], 1)])
def test_reward_predictions_accuracy(guess, accuracy):
    args, agent, replay, _ = collect()
    replay.ring.reward.zero_()
    agent.reward_head[-1].bias.data = tensor(guess).float()
    charts = u.compute_losses(agent, agent.cnn, newest(replay, args), replay, args)[1]
    assert charts == {"accuracy/reward_prediction": accuracy}


def test_dueling_has_no_relu_before_its_sum():
    assert u.dueling(tensor([[[-5.0, -1, 3]]])).tolist() == [[[-7, -3]]]
    assert u.Agent(ARGS, 4).decode(torch.randn(2, 3, 16)).min() < 0


def first_layer_sees(agent, levels):
    seen = []
    agent.cnn.convs.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent.cnn(tensor(levels, dtype=torch.uint8).expand(1, 84, 84, 3))
    return seen[0][0, :, 0, 0].tolist()


@pytest.mark.parametrize(("centered", "expected"), [(True, [-1, 0, 3 - 1 / 64]), (False, [0, 64 / 255, 1])])
def test_the_scale_of_pixels(centered, expected):
    assert first_layer_sees(u.Agent(replace(ARGS, center_frames=centered), 2), [0, 64, 255]) == pytest.approx(expected)


def test_a_released_checkpoint_sees_the_pixels_that_it_trained_on():
    path = TESTS / "fixtures/unreal_a3c_v1/checkpoint.pt"
    for saved in (u.load_checkpoint(path), torch.load(path, weights_only=True)):
        assert first_layer_sees(u.load_agent(saved), [0, 51, 255]) == pytest.approx([0, 0.2, 1])
    assert u.parse_args(["--resume", str(path)])[0].center_frames is False


def test_shapes_at_the_papers_size():
    agent = u.Agent(u.Args(), 9)
    assert agent.cnn(torch.zeros(2, 3, 84, 84, 3, dtype=torch.uint8)).shape == (2, 3, 32, 9, 9)
    assert u.dueling(agent.decode(torch.zeros(2, 3, 256))).shape == (2, 3, 9, 20, 20)


@pytest.mark.parametrize(
    ("name", "control", "parts"),
    [
        ("policy", "pixel", {"cnn", "linear", "lstm", "policy"}),
        ("entropy", "pixel", {"cnn", "linear", "lstm", "policy"}),
        ("value", "pixel", {"cnn", "linear", "lstm", "value"}),
        ("value_replay", "pixel", {"cnn", "linear", "lstm", "value"}),
        ("reward_prediction", "pixel", {"cnn", "reward_head"}),
        ("control", "pixel", {"cnn", "linear", "lstm", "control_head"}),
        ("control", "feature", {"cnn", "linear", "lstm", "control_head"}),
        ("control", "change", {"cnn", "linear", "lstm", "control_head"}),
        ("control", "reconstruction", {"cnn", "linear", "lstm", "control_head"}),
    ],
)
def test_gradient_paths(name, control, parts):
    args, agent, replay, _ = collect(control=control)
    losses_of(args, agent, replay)[name].backward()
    reached = {name for name, p in agent.named_parameters() if p.grad is not None and p.grad.any()}
    assert reached == {name for name, _ in agent.named_parameters() if name.split(".")[0] in parts}


def test_the_gradient_is_clipped_by_its_norm():
    layer = torch.nn.Linear(1, 1)
    for max_norm, expected in ((10, [3, 4]), (1, [0.6, 0.8])):
        gradient = u.clipped_gradient(3 * layer.weight.sum() + 4 * layer.bias.sum(), layer, max_norm)
        assert gradient.tolist() == pytest.approx(expected)


def test_zero_switches_a_task_off_with_its_cost():
    args, agent, replay, _ = collect(**NO_TASKS)
    assert set(losses_of(args, agent, replay)) == {"policy", "entropy", "value"}
    assert len(replay.ring.frame) == args.num_steps + 1
    assert {name for name, _ in agent.named_children()} == {"cnn", "linear", "lstm", "policy", "value"}


def test_rows_keep_the_last_frame_and_one_clipped_reward():
    _, _, replay, actor = collect(steps=7)
    rows = replay.ring.at((slice(8), 0))
    assert rows.frame.dtype == torch.uint8
    assert rows.frame[:, 0, 0, 0].tolist() == rows.age.tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert rows.terminal.tolist() == [0, 0, 0, 0, 0, 1, 0, 0]
    assert rows.reward.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert actor.episodes == [(5.0, 5)] * 2  # and the score is not clipped


@pytest.mark.parametrize(("env", "bootstrap"), [("Counter-v0", 0), ("Counter_truncated-v0", 2)])
def test_a_time_limit_bootstraps_and_a_terminal_is_replayed(env, bootstrap):
    args, agent, replay, _ = collect(steps=7, num_steps=7, env=f"stand_ins:{env}", gamma=0.5)
    agent.value.weight.data.zero_(), agent.value.bias.data.fill_(2)
    first = [0.25 + bootstrap / 32, 0.5 + bootstrap / 16, 1 + bootstrap / 8, bootstrap / 4, bootstrap / 2]
    expected = 0.5 * sum((r - 2) ** 2 for r in [*first, 0.5 * 2])  # the step between the episodes does not count
    losses = losses_of(args, agent, replay)
    assert losses["value_replay"].item() == pytest.approx(expected)
    assert losses["value"].item() == pytest.approx(0.5 * expected)


@pytest.mark.parametrize(("control", "returns"), [("pixel", [1.9375, 1.875, 1.75, 1.5, 1, 1]), ("change", [1] * 6)])
def test_no_pixel_reward_crosses_episodes(control, returns):
    args, agent, replay, _ = collect(steps=7, num_steps=7, control=control, control_gamma=0.5, lambda_pc=1)
    for p in agent.control_head.parameters():
        p.data.zero_()
    expected = 400 * 0.5 * sum((r / 255) ** 2 for r in returns)
    assert losses_of(args, agent, replay)["control"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("levels", "rewards"), [((0.2, 0.5), (0.2, 0.5)), ((10, 40), (0.25, 1)), ((0, 0), (0, 0))])
def test_feature_control_rewards_come_from_the_target_network_and_stay_under_one(levels, rewards):
    args, agent, replay, _ = collect(steps=3, num_steps=3, control="feature", control_gamma=0, lambda_pc=1)
    for p in agent.control_head.parameters():
        p.data.zero_()
    features = tensor(levels).repeat(16)[:, None, None].expand(3, 2, 32, 9, 9)  # half the units at each level
    loss = losses_of(args, agent, replay, lambda frames: features)["control"]
    assert loss.item() == pytest.approx(3 * 0.5 * 200 * (rewards[0] ** 2 + rewards[1] ** 2))


@pytest.mark.parametrize("fast", [False, True])
def test_lstm_state_is_carried_reset_and_reproduced(monkeypatch, fast):
    monkeypatch.setattr(u, "precision", lambda args: torch.float32)
    _, agent, replay, _ = collect(steps=50, agent=u.accelerate(u.Agent(ARGS, 2), replace(ARGS, accelerate=fast)))
    steps = replay.sequences(9, newest=True, drawn=True)  # both halves start from a stored state, and end on a warm one
    outputs, _ = agent(steps)
    torch.testing.assert_close(outputs[:-1], steps.state[1:, :, 0])
    firsts = outputs[steps.age == 0]
    torch.testing.assert_close(firsts, firsts[:1].expand_as(firsts))
    forgetful, _ = agent(steps._replace(state=0 * steps.state))
    assert not torch.allclose(forgetful[0], outputs[0])


def test_sequences_never_cross_the_rings_seam_and_reach_both_ends():
    _, _, replay, _ = collect(steps=40, buffer_size=10)
    starts = set()
    for _ in range(30):
        ages = replay.sequences(9, newest=True, drawn=True).age
        assert ((ages[1:] - ages[:-1]) % 6 == 1).all()
        assert ages[-1, :2].tolist() == [40 % 6] * 2
        starts |= set(ages[0, 2:].tolist())
    assert starts == {31 % 6, 32 % 6}


@pytest.mark.parametrize("num_envs", [1, 4])
def test_skewed_samples(num_envs):
    _, _, replay, _ = collect(steps=45, buffer_size=20, num_envs=num_envs)
    samples = [replay.sample_skewed() for _ in range(200)]
    frames, rewards = torch.cat([f[:, :, 0, 0, 0].T for f, _ in samples]), torch.cat([r for _, r in samples])
    assert rewards.mean() == pytest.approx(0.5, abs=0.1)  # a third of the windows are rewarding
    assert frames[rewards == 1].unique(dim=0).tolist() == [[0, 1, 2]]  # the reward right after the third frame
    assert frames[rewards == 0].unique(dim=0).tolist() == [[1, 2, 3], [2, 3, 4]]  # never across episodes


def test_skewed_sampling_before_the_first_reward():
    assert collect(steps=1)[2].sample_skewed() is collect(steps=2)[2].sample_skewed() is None
    args, agent, replay, _ = collect(steps=8)
    replay.ring.reward.zero_()
    assert replay.sample_skewed()[1].tolist() == [0, 0]
    assert losses_of(args, agent, replay)["reward_prediction"].isfinite()


def test_rmsprop_is_tensorflows():
    args = replace(ARGS, optimizer="rmsprop", learning_rate=7e-4)
    shared = u.Shared(args, u.Agent(args, 2))
    shared.weights.zero_()
    shared.push(0, torch.full_like(shared.weights, 0.1), steps=1)
    assert shared.weights[0].item() == pytest.approx(-6.704476e-05)


def test_adam_is_torchs_with_a_falling_rate():
    args = replace(ARGS, total_timesteps=4)
    shared = u.Shared(args, u.Agent(args, 2))
    reference = torch.optim.Adam([weights := shared.weights.clone()])
    for share in (1, 0.75, 0.5):
        weights.grad = torch.randn_like(weights).sign() * (0.1 + torch.rand_like(weights))  # far above Adam's ε
        reference.param_groups[0]["lr"] = share * args.learning_rate
        reference.step()
        shared.push(0, weights.grad, steps=1)
    torch.testing.assert_close(shared.weights, weights)
    assert all(x.is_shared() for x in (shared.weights, shared.mean, shared.square, shared.updates))


def test_a_lost_write_cannot_throw_a_weight_far():
    shared = u.Shared(ARGS, u.Agent(ARGS, 2))
    before = shared.weights.clone()
    shared.mean.fill_(0.01)  # another worker's write, whose write to `square` has not arrived
    shared.push(0, torch.zeros_like(before), steps=1)
    assert (shared.weights - before).abs().max() < 4 * ARGS.learning_rate


def test_gradients_are_clipped_and_do_not_accumulate(monkeypatch):
    """With frozen weights and one action, every rollout of whole episodes has the same gradient."""
    monkeypatch.setattr(u.Agent, "act", lambda self, now: (torch.zeros(2, dtype=torch.long), self(now)[1].detach()))
    for limit in (1e9, 0.01):
        args, pushed = replace(ARGS, num_steps=6, total_timesteps=30, max_grad_norm=limit, **NO_TASKS), []
        shared = u.Shared(args, u.Agent(args, 2))
        shared.push = lambda rank, gradient, steps, pushed=pushed: pushed.append(gradient.clone())
        for _ in zip(range(3), u.learn(0, args, shared), strict=False):
            pass
        torch.testing.assert_close(pushed[2], pushed[0])
    assert pushed[0].norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("control", ["pixel", "feature", "reconstruction"])
def test_fast_path_computes_what_the_plain_one_does(monkeypatch, control):
    monkeypatch.setattr(u, "precision", lambda args: torch.bfloat16)
    args, plain, replay, _ = collect(control=control)
    replay.ring.frame.random_(256)
    results = []
    for agent in (plain, u.accelerate(copy.deepcopy(plain), args)):
        torch.manual_seed(0)
        losses = losses_of(args, agent, replay)
        results.append((losses, u.clipped_gradient(sum(losses.values()), agent, 1e9)))
    (expected_losses, expected), (losses, gradient) = results
    torch.testing.assert_close(losses, expected_losses, rtol=0.02, atol=0.01)
    assert (gradient - expected).norm() < 0.05 * expected.norm()


def test_the_fast_path_follows_an_edited_convolution(monkeypatch):
    monkeypatch.setattr(u, "precision", lambda args: torch.float32)
    agent, frames = u.Agent(ARGS, 2), torch.randint(256, (2, 84, 84, 3), dtype=torch.uint8)
    agent.cnn.convs[2] = torch.nn.Conv2d(16, 32, 5, stride=2, padding=1)
    torch.testing.assert_close(u.accelerate(copy.deepcopy(agent), ARGS).cnn(frames), agent.cnn(frames))


def test_a_worker_replays_each_row_once_even_one_step_at_a_time(monkeypatch):
    args, replays = replace(ARGS, num_steps=1, total_timesteps=14), []
    monkeypatch.setattr(u, "Replay", lambda *sizes, make=u.Replay: replays.append(make(*sizes)) or replays[0])
    reports = list(u.learn(0, args, u.Shared(args, u.Agent(args, 2))))
    assert [steps for steps, _, _ in reports] == [2, 2, 2, 2, 2, 0, 2, 2]  # no action leads to a first frame
    assert replays[0].ring.age[: replays[0].rows, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
