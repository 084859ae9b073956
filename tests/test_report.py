"""Gathering results and reporting on them, from made-up result files."""

import json
import shlex
from dataclasses import asdict

import gather
import measures
import numpy as np
import plots
import pytest
import report
from support import TESTS

import mssa_sac
import unreal_a3c

A3C = {"exp_name": "a3c", "lambda_pc": 0, "lambda_rp": 0, "lambda_vr": 0}
RAD = {"exp_name": "rad", "lambda_rot": 0, "lambda_inv": 0, "lambda_curl": 0}


def score(mean, **clips):
    return {"mean": mean, "std": 0, "returns": [mean], **clips}


@pytest.fixture
def write(tmp_path):
    """Make a run folder. `scores` is the score in `train`, or one for each mode."""

    def write(scores, script=mssa_sac, curve=(), sweep=None, file=None, **settings):
        args = asdict(script.Args(**settings | ({"workers": 2} if script is unreal_a3c else {})))
        results = script.FORMAT | {"env": args["env"], "seed": args["seed"], "weights": "w", "seconds": 90}
        results |= {"step": args["total_timesteps"], "sim_steps": 4 * args["total_timesteps"], "curve": list(curve)}
        results |= {"settings": {name: value for name, value in args.items() if name not in script.FREE_FLAGS}}
        results |= {"eval": scores if isinstance(scores, dict) else {"train": score(scores)}, "machine": {"workers": 2}}
        (folder := tmp_path / "runs" / f"run{len([*tmp_path.glob('runs/*')])}").mkdir(parents=True)
        (folder / "results.json").write_text(json.dumps(results | (file or {})))
        if sweep:
            (folder / "sweep.json").write_text(json.dumps(sweep))
        return folder

    return write


@pytest.fixture
def text(tmp_path, monkeypatch):
    """The report's text, without the time that plots take."""
    monkeypatch.setattr(plots, "draw", lambda *_: [])

    def text(source="runs"):
        report.main(tmp_path / source, tmp_path / "le rapport")
        return (tmp_path / "le rapport" / "report.md").read_text("utf-8")

    return text


def adapt(folder, mean, **changes):
    results = json.loads((folder / "results.json").read_text())
    (folder / "adapted.json").write_text(json.dumps(results | {"eval": {"train": score(mean)}} | changes))


def test_only_seeds_are_pooled(write, text):
    for seed, mean in enumerate([600, 700, 800, 100]):
        write(mean, seed=seed)
    write(111, lambda_rot=0.5)
    write(222, exp_name="edit")
    write(333, total_timesteps=5000)
    write(444, batch_size=64)
    write(555, file={"format_version": 1})
    _, plain, batch, old = text().split("\n## ")
    assert "| mssa | 550 ± 311 | 100,000 | 1.5 | 0, 1, 2, 3 | 1 |" in plain  # √((50² + 150² + 250² + 450²) / 3)
    assert "| mssa --lambda-rot 0.5 | 111 |" in plain and "| mssa (edit) | 222 |" in plain
    assert "| walker-walk, 5,000 steps | mssa | 333 |" in plain
    assert "--batch-size 64" in batch and "| 444 |" in batch
    assert "version 0.1" in old and "| 555 |" in old


def test_quick_runs_of_any_length_share_a_table_with_their_teachers_and_the_paper(write, text):
    common = {"preset": "quick", "robust": True, "exp_name": "robust"}
    write({"train": score(900), "teacher/train": score(800)}, env="cartpole-balance", total_timesteps=7000, **common)
    write({"train": score(700), "teacher/train": score(400)}, env="walker-walk", action_repeat=3, **common)
    _, section = text().split("\n## ")
    assert "| cartpole-balance | robust, teacher | 800 | 7,000 | 1.5 |" in section
    assert "| walker-walk | the paper's mssa | 657 ± 70 | 100,000 |" in section
    assert "| robust | mean | 800 |" in section and "| robust, teacher | mean | 600 |" in section
    assert "| the paper's mssa | mean | 823 |" in section  # (989 + 657) / 2


def test_clips_that_share_names_are_not_pooled(write, text):
    for seed, (mean, digest) in enumerate([(100, "aa"), (300, "aa"), (900, "bb")], 1):
        write({"video_hard": score(mean, clips=["video0.mp4"], clips_id=digest)}, seed=seed)
    assert "| video_hard, clips 1 | video_hard, clips 2 |" in (page := text())
    assert "| 200 ± 141 (seed 1, 2) | 900 (seed 3) |" in page


def test_adapted_scores_stand_only_beside_the_weights_that_earned_them(write, text):
    adapt(write(1, exp_name="pad", lambda_rot=0, lambda_curl=0, gray_prob=0, lambda_mode="separate"), 2)
    adapt(write(3), 4)
    adapt(stale := write(5, exp_name="stale"), 6, weights="older")
    page = text()
    for line in ("pad, not adapted | 1", "pad | 2", "mssa | 3", "mssa, adapted | 4", "mssa (stale) | 5"):
        assert f"| {line} |" in page
    assert "| 6 |" not in page and f"{stale.name}/adapted.json" in page


def test_every_run_is_shown_or_named(write, text, capsys):
    write(1)
    write({}, exp_name="unscored")
    write(7, file={"settings": asdict(mssa_sac.Args()) | {"lambda_fourth": 0.1}})
    left = [write(2), write(3, seed=2, file={"step": 10}), write(4, seed=3, file={"format_version": 99})]
    for contents in ('{"accuracy": 0.9}', "[]", "{", None):
        (path := write(5) / "results.json").write_text(contents) if contents else path.rename(
            path.parent / "sweep.json"
        )
        left.append(path.parent)
    page, printed = text(), capsys.readouterr().out
    assert "| mssa | 1 |" in page and "| mssa (unscored) |  |" in page and "| mssa --lambda-fourth 0.1 | 7 |" in page
    assert all(str(folder) in printed and folder.name in page.partition("## Left out")[2] for folder in left)


def test_names_stay_text(write, text):
    write(1, exp_name="a|b <i> [c](d) __e__\n# f", env="<b>x_y-v0")
    page = text()
    assert not any(markup in page for markup in ("a|b", "<", "](", "__", "\n# f")) and "x_y-v0" in page


def test_results_of_the_first_release_open(text):
    assert text(TESTS / "fixtures").count("by version 0.1 of the script") == 2


def test_varied_values_get_intervals_and_a_plot(write, tmp_path):
    for seed, offset in enumerate([-100, 0, 100]):
        write(500 + offset, seed=seed, **RAD)
        for value, mean in [("10", 700), ("2", 600)]:
            sweep = {"variant": "mssa", "varied": {"lambda_rot,lambda_inv": value}}
            write(mean + offset, seed=seed, sweep=sweep, lambda_rot=float(value), lambda_inv=float(value))
    tasks, _, _ = report.arrange(*report.group(gather.read(tmp_path, []), []).values(), "mssa")
    assert "| mssa, lambda-rot/inv 10 | 700 [452, 948] |" in report.interval_table(tasks, ["train"])  # 4.303 · 100 / √3
    [axes] = plots.against(tasks["walker-walk"], "lambda_rot,lambda_inv", "walker-walk", "train").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["rad", "2", "10"]
    ends = [bar.get_segments()[0][:, 1] for bar in axes.collections]
    assert np.allclose(ends, [[252, 748], [352, 848], [452, 948]], atol=1)
    assert [657, 657] in [list(line.get_ydata()) for line in axes.lines]  # the paper's figure


@pytest.mark.parametrize(("sim_steps", "expected"), [(False, [5000, 100_000]), (True, [20_000, 400_000])])
def test_learning_curves(write, sim_steps, expected):
    [(_, run)] = gather.read(write(1, curve=[(1, 10), (5000, 30), (99_999, 70)]), [])
    [axes] = plots.learning({"it": measures.Row("walker-walk", "mssa", "mssa", {}, [run])}, "", sim_steps).axes
    assert axes.lines[0].get_xydata().T.tolist() == [expected, [20, 70]]


def test_steps_to_reach_a3c_and_human_scores(write, text):
    common, steps = {"script": unreal_a3c, "env": "ALE/Pong-v5", "total_timesteps": 2000}, range(100, 2001, 100)
    write(-20.7, curve=[(step, step) for step in steps], **common, **A3C)  # a random player's score
    write(14.6, curve=[(step, 4 * step) for step in steps], **common)  # a human's
    write(14.6, curve=[(step, step / 2) for step in steps], exp_name="slow", **common)
    assert "| a3c | 2,000 | 0 |" in (page := text()) and "| unreal | 500 | 100 |" in page
    assert "| unreal (slow) | not reached |" in page


def test_an_agent_that_did_not_learn_reaches_nothing():
    def runs(returns):
        return [{"curve": list(enumerate(returns, 1))}]

    rising, noise = runs(range(20)), np.random.default_rng(0).normal(30, 5, (20, 20))
    for flat in map(runs, [[30] * 20, [99, 50] + [30] * 18, [30] * 19 + [99], [], *noise]):
        assert measures.steps_to_match(flat, rising) == "no learning seen"
        assert measures.steps_to_match(rising, flat) == "no learning seen in A3C"


def test_gathering_keeps_runs_and_their_commands(write, text, tmp_path):
    study, settings = tmp_path / "study.jsonl", {"preset": "quick", "robust": True, "color_std": 0, "exp_name": "a; b"}
    gather.main([write(100, curve=[(step, 1.0) for step in range(1, 10_000)], **settings)], study)
    gather.main([write(200, seed=2, **settings)], study)
    gather.main([write(300, seed=2, **settings)], study)  # scored again
    assert "| 200 ± 141 |" in text(study) and study.stat().st_size < 5000
    before = study.read_text()
    gather.main([study], study)
    assert study.read_text() == before
    flags = "--env walker-walk --preset quick --robust --color-std 0.0 --seed 2 --exp-name 'a; b' --eval-episodes 1"
    assert ["python", "mssa_sac.py", *shlex.split(flags)] in [
        shlex.split(json.loads(line)["command"]) for line in before.splitlines()
    ]
    study.write_text(before + "<<<<<<< a conflict\n")
    with pytest.raises(SystemExit, match="would be lost.*study.jsonl:3"):
        gather.main([tmp_path / "runs"], study)


@pytest.mark.parametrize("study", sorted(TESTS.parent.glob("benchmarks/results/*.jsonl")), ids=lambda path: path.stem)
def test_committed_commands_follow_the_defaults_of_today(study, tmp_path):
    gather.main([study], fresh := tmp_path / "fresh.jsonl")
    assert fresh.read_text() == study.read_text(), f"run: python benchmarks/gather.py {study} --out {study}"
