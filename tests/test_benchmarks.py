"""Sweeps, adaptation, reports and the Ray launcher."""

import json
import shutil
import threading
from dataclasses import asdict, replace

import adapt
import pictures
import pytest
import report
import sweep
import torch
import variants
from matplotlib.image import imread
from test_mssa_learning import TINY
from test_runs import MSSA, TESTS, UNREAL, checkpoint, results, wait_for_step

import mssa_sac
import unreal_a3c


def write_run(folder, script, score, curve=(), **settings):
    base = mssa_sac.PRESETS[settings.get("preset", "paper")] if script is mssa_sac else script.Args()
    args = replace(base, **settings)
    saved = {"args": asdict(args), "step": args.total_timesteps, "curve": list(curve), "machine": {"workers": 2}}
    scores = {"train": {"mean": score, "std": 0, "returns": [score]}}
    path = folder / str(len(list(folder.iterdir()))) / "results.json"
    script.write_results(path, saved | {"sim_steps": 0, "seconds": 0}, scores)
    return path


def make_report(folder):
    report.main(folder, out := folder / "le rapport")
    assert all(plot.read_bytes().startswith(b"\x89PNG") for plot in out.glob("*.png")) and any(out.glob("*.png"))
    return (out / "report.md").read_text().split("\n## ")[1:]


def test_report_never_mixes_settings_and_shows_published_figures_only_where_they_match(tmp_path):
    for seed, score in enumerate([600, 700, 800, 100]):
        write_run(tmp_path, mssa_sac, score, seed=seed)
    write_run(tmp_path, mssa_sac, 111, lambda_rot=0.5)
    write_run(tmp_path, mssa_sac, 222, batch_size=64)
    write_run(tmp_path, mssa_sac, 333, preset="quick", **variants.VARIANTS["mssa"]["rad"])
    batch, paper, quick = make_report(tmp_path)
    assert "| walker-walk |  |  |  | 550 ± 311 |  |  |  |  | 111 |" in paper  # √((50² + 150² + 250² + 450²) / 3)
    assert "| 650 [" in paper and "lambda_rot=0.5" in paper
    assert "| walker-walk, published | 616 ± 6 | 562 ± 131 | 620 ± 76 | 657 ± 70 |" in paper
    assert "--batch-size 64" in batch and "| 222 |" in batch and "published" not in batch
    assert "| walker-walk |  | 333 |" in quick and "published" not in quick


def test_report_on_unreal(tmp_path):
    common = {"env": "ALE/Pong-v5", "total_timesteps": 2000}
    steps = range(100, 2001, 100)
    write_run(tmp_path, unreal_a3c, -20.7, [(s, s) for s in steps], **common, **variants.VARIANTS["unreal"]["a3c"])
    write_run(tmp_path, unreal_a3c, 14.6, [(s, 4 * s) for s in steps], **common)
    [section] = make_report(tmp_path)
    assert "| a3c | 1 (1) | -20.7 |  | 2,000 | 0 |" in section
    assert "| unreal | 1 (1) | 14.6 |  | 500 | 100 |" in section


def test_report_names_the_robust_variants(tmp_path):
    names = [name for name in variants.VARIANTS["mssa"] if name.startswith("robust")]
    for score, name in enumerate(names, 1):
        write_run(tmp_path, mssa_sac, score, **variants.VARIANTS["mssa"][name])
    [section] = make_report(tmp_path)
    assert f"| no-gray | {' | '.join(names)} |" in section and "|  | 1 | 2 | 3 |\n" in section


def test_report_shows_scores_with_and_without_adaptation(tmp_path):
    for name, plain, adapted in [("pad", 1, 2), ("mssa", 3, 4)]:
        path = write_run(tmp_path, mssa_sac, plain, **variants.VARIANTS["mssa"][name])
        scores = {"train": {"mean": adapted, "std": 0, "returns": [adapted]}}
        path.with_name("adapted.json").write_text(json.dumps(json.loads(path.read_text()) | {"eval": scores}))
    [section] = make_report(tmp_path)
    assert "| pad | mssa | id-curl | rot-curl | rot-id | no-gray | mssa, adapted | pad, not adapted |" in section
    assert "| walker-walk |  |  | 2 | 3 |  |  |  |  | 4 | 1 |" in section


@pytest.mark.slow
def test_pictures(tmp_path):
    for script in ("mssa_sac", "unreal_a3c"):
        pictures.main(TESTS / "fixtures" / f"{script}_v1", tmp_path)
    shown = {path.stem: imread(path) for path in tmp_path.iterdir()}
    assert set(shown) == {"environments", "batch", "pixel_control"}
    assert all((image[..., 0] != image[..., 2]).mean() > 0.2 for image in shown.values())  # coloured: not empty axes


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
    agent = mssa_sac.Agent(args := replace(TINY, **variants.VARIANTS["mssa"][variant]), 2)
    policy = adapt.AdaptivePolicy(agent, args)
    for _ in range(3):
        policy(torch.randint(256, (1, 9, 20, 20), dtype=torch.uint8))
    moved = [name for name, p in policy.agent.state_dict().items() if not p.equal(agent.state_dict()[name])]
    assert {".".join(name.split(".")[:2]) for name in moved} == parts


@pytest.mark.slow
def test_sweep_skips_resumes_and_outlives_a_failure(tmp_path, capsys):
    def go(*flags, envs=("cartpole-balance",)):
        options = ["--script", "mssa", "--variants", "pad", "--seeds", "1", "--out", str(tmp_path), "--jobs", "2"]
        sweep.main([*options, "--envs", *envs, "--", *MSSA, "--eval-episodes", "1", *flags])

    folder = tmp_path / "cartpole-balance" / "pad" / "1"
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        go("--total-timesteps", "14", envs=["no-such", "cartpole-balance"])
    assert "--env no-such is not a task" in capsys.readouterr().out
    go("--total-timesteps", "14")
    assert "skipped" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        go("--total-timesteps", "14", "--gamma", "0.5")
    assert "another --gamma" in capsys.readouterr().out
    go("--total-timesteps", "16")
    adapted = json.loads((folder / "adapted.json").read_text())
    assert results(folder)["step"] == adapted["step"] == 16 and adapted["eval"] != results(folder)["eval"]
    assert report.number(adapted["eval"]["train"]["mean"]) in make_report(tmp_path)[0]


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes on the loopback interface."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback alone, on any system
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    import ray
    from ray.cluster_utils import Cluster

    # Ray's API server asks cloud metadata services where it runs, even with usage statistics off.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    cluster = Cluster()
    cluster.nodes = [cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2)]
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.slow
def test_sweep_on_a_cluster_brings_results_back_and_resumes_there(cluster, tmp_path):
    shutil.copytree(TESTS / "fixtures" / "unreal_a3c_v1", cut := tmp_path / "doom_basic" / "unreal" / "1")
    torch.save(checkpoint(cut) | {"args": checkpoint(cut)["args"] | {"exp_name": "unreal"}}, cut / "checkpoint.pt")
    before = results(cut)
    options = f"--script unreal --envs doom/basic --variants unreal --seeds 1 2 --ray {cluster.address} --cpus 1"
    sweep.main([*options.split(), "--out", str(tmp_path), "--", *UNREAL, "--hidden-size=2", "--total-timesteps=400"])
    assert results(cut)["step"] >= 400 and results(cut)["curve"][: len(before["curve"])] == before["curve"]
    assert checkpoint(cut.with_name("2"))["step"] >= 400


@pytest.mark.slow
def test_unreal_learns_on_a_cluster_that_loses_a_node(cluster, tmp_path):
    import unreal_ray

    def lose_a_node():
        wait_for_step(tmp_path, 500)
        cluster.remove_node(cluster.nodes[1], allow_graceful=False)
        lost_at.append(checkpoint(tmp_path)["step"])

    lost_at = []
    (thread := threading.Thread(target=lose_a_node, daemon=True)).start()
    flags = "--env stand_ins:Choice-v0 --total-timesteps 12000 --learning-rate 0.01 --checkpoint-seconds 0.1"
    flags += " --eval-episodes 10 --workers 1"
    unreal_ray.main(["--address", cluster.address, "--", *UNREAL, *flags.split(), "--run-dir", str(tmp_path)])
    thread.join()
    assert results(tmp_path)["machine"]["workers"] == 2  # the actors, whatever --workers is
    assert lost_at[0] < 12000 <= results(tmp_path)["step"]
    assert results(tmp_path)["eval"]["train"]["mean"] > 4.5  # of 5; chance is 2.5
