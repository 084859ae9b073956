"""What a sweep plans, and what adaptation trains."""

from pathlib import Path

import adapt
import pytest
import sweep
import torch
import variants

import mssa_sac


def plan(names, *vary):
    jobs = sweep.plan(sweep.Sweep("mssa", ["walker-walk"], names.split(), Path(), vary, seeds=(7,)), [])
    return {job.folder.as_posix().removeprefix("walker-walk/"): " ".join(job.flags) for job in jobs}


def test_tied_flags_vary_together_but_for_what_a_variant_sets():
    jobs = plan("rad id-curl", "lambda-rot,lambda_inv=0.1,2")
    assert list(jobs) == ["rad/7", "id-curl/lambda-rot,lambda-inv=0.1/7", "id-curl/lambda-rot,lambda-inv=2/7"]
    assert "--lambda-rot 0 --lambda-inv 2 " in jobs["id-curl/lambda-rot,lambda-inv=2/7"]


def test_lists_multiply_and_can_be_for_one_variant():
    jobs = plan("sac mssa", "layer-norm=True,False", "mssa:video-dir=../a,b")
    assert len(jobs) == 2 + 4 and "--no-layer-norm" in jobs["sac/layer-norm=False/7"]
    assert "--layer-norm --video-dir ../a" in jobs["mssa/layer-norm=True/video-dir=..%2Fa/7"]


@pytest.mark.parametrize("vary", ["gamma", "gamma=", "gamma=1,,2", "gama=1", "seed=1", "sac:gamma=1", "tau=1 tau=2"])
def test_a_bad_list_is_refused_by_name(vary):
    with pytest.raises(SystemExit, match=f"--vary {vary.split()[-1]}"):
        plan("mssa", *vary.split())


def test_the_study_gives_both_agents_the_same_draw():
    for seed in range(20):
        a3c, full = (variants.settings_of("unreal", name, seed) for name in variants.STUDY)
        assert a3c == full | {"lambda_pc": 0, "lambda_rp": 0, "lambda_vr": 0}
        assert 1e-4 <= full["learning_rate"] <= 5e-3 and 5e-4 <= full["ent_coef"] <= 1e-2
    assert full != variants.settings_of("unreal", "unreal-sampled", 0)


@pytest.mark.parametrize(
    ("variant", "parts"),
    [("pad", {"encoder.shared", "task_branch.0", "task_branch.1", "inverse_head.hidden", "inverse_head.out"}),
     ("mssa", {"encoder.shared", "encoder.convs", "encoder.projection", "task_branch.0", "task_branch.1", "curl_weight",
               "inverse_head.hidden", "inverse_head.out", "rotation_head.hidden", "rotation_head.out"})],
)  # fmt: skip
def test_adaptation_trains_a_copy_on_its_own_tasks(variant, parts):
    torch.manual_seed(0)
    tiny = {"render_size": 20, "crop_size": 16, "conv_layers": 3, "shared_layers": 2, "filters": 4, "hidden_size": 8}
    agent = mssa_sac.Agent(args := mssa_sac.Args(**tiny, **variants.VARIANTS["mssa"][variant]), 2)
    policy = adapt.AdaptivePolicy(agent, args)
    for _ in range(3):
        policy(torch.randint(256, (1, 9, 20, 20), dtype=torch.uint8))
    moved = [name for name, p in policy.agent.state_dict().items() if not p.equal(agent.state_dict()[name])]
    assert {".".join(name.split(".")[:2]) for name in moved} == parts
