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


def test_a_cuda_graph_has_the_gradients_of_plain_fp32():
    gradients = []
    for fast in (False, True):
        learner = make_learner("cuda", frozen=True, accelerate=fast)
        for _ in range(6):  # the last two are replays of the graph
            torch.manual_seed(0)
            learner.update_all()
        gradients.append({name: p.grad for name, p in learner.agent.named_parameters() if p.requires_grad})
    for name, expected in gradients[0].items():
        assert (gradients[1][name] - expected).norm() <= 0.2 * expected.norm(), name
