"""What a GPU compiles, traced on the CPU."""

import torch
from support import make_learner
from torch._dynamo.testing import CompileCounterWithBackend

import mssa_sac as m


def test_compiled_convolutions_give_the_same_weights(monkeypatch):
    torch.compiler.reset()
    compile_, backend = torch.compile, CompileCounterWithBackend("aot_eager")  # the GPU's tracing, without its kernels
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, backend=backend, **options))
    weights = []
    for compiled in (False, True):
        learner = make_learner(accelerate=True, lambda_mode="separate", **m.ROBUST)
        if compiled:
            m.compile_convolutions([module for module in learner.agent.modules() if isinstance(module, m.Trunk)])
            monkeypatch.setattr(torch._dynamo.config, "suppress_errors", False)
        learner.update(), learner.update(), learner.act()
        graphs = backend.frame_count
        learner.update(), learner.update(), learner.act(), m.diagnose(learner)
        assert backend.frame_count == graphs  # or a compilation would fall into the recording of a CUDA graph
        weights.append(learner.agent.state_dict())
    assert graphs > 2
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
