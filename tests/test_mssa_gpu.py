"""MSSA on a CUDA device. `make gpu-check` runs these."""

import pytest
import torch
from support import TINY, make_learner

import mssa_sac as m

pytestmark = pytest.mark.skipif(m.find_device("auto").type != "cuda", reason="needs a GPU")


@pytest.mark.parametrize("flags", [{}, m.ROBUST | {"lambda_mode": "separate"}])
def test_a_cuda_graph_draws_fresh_numbers_and_sees_new_data(monkeypatch, flags):
    learner = make_learner("cuda", frozen=True, accelerate=True, **flags)
    monkeypatch.setattr(torch._dynamo.config, "suppress_errors", False)
    losses = [learner.update()["critic"].item() for _ in range(14)]
    actions = [tuple(learner.act().tolist()) for _ in range(14)]
    assert len(set(losses)) == len(set(actions)) == 14
    for age in range(TINY.buffer_size + 1):
        learner.replay.add(m.Row(torch.zeros(3, 20, 20, dtype=torch.uint8), reward=1000.0, age=age))
    assert learner.update_all()["critic"].item() == pytest.approx(1000**2, rel=0.05)


def test_a_cuda_graph_has_the_gradients_of_the_calls_that_it_records():
    def gradient(learner, calls):
        for _ in range(calls):
            torch.manual_seed(0)
            learner.update_all()
        return torch.cat([p.grad.flatten() for p in learner.agent.parameters() if p.requires_grad])

    plain = gradient(make_learner("cuda", frozen=True), calls=1)
    called = gradient(learner := make_learner("cuda", frozen=True, accelerate=True), calls=3)
    replayed = gradient(learner, calls=3)
    assert (replayed - called).norm() <= 0.01 * called.norm()
    assert (called - plain).norm() <= 0.3 * plain.norm()  # bf16 turns some ReLUs of so small a network on or off
