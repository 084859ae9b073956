"""`make clips`, against a local repository that is laid out like the benchmark's."""

import os
import subprocess
from types import SimpleNamespace

import clips
import pytest


@pytest.fixture
def benchmark(tmp_path):
    (data := tmp_path / "benchmark" / clips.SOURCE).mkdir(parents=True)

    def git(*words):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *words]
        return subprocess.check_output(command, cwd=tmp_path / "benchmark", text=True).strip()

    def commit():
        git("add", ".")
        git("commit", "--no-gpg-sign", "-m", "Change the clips")
        return git("rev-parse", "HEAD")

    def get(commit):
        url = (tmp_path / "benchmark").as_uri()
        clips.main(["--repository", url, "--commit", commit, "--folder", str(tmp_path / "my copy/clips")])

    git("init", "--quiet")
    git("config", "uploadpack.allowFilter", "true")  # as on GitHub
    for name in [*clips.NAMES, "notes.txt", "../video_hard.mp4"]:
        (data / name).write_text(name)
    return SimpleNamespace(data=data, commit=commit, get=get, folder=tmp_path / "my copy/clips")


def test_only_the_clips_of_the_pinned_commit_are_downloaded(benchmark, tmp_path, monkeypatch, capsys):
    (benchmark.data / "../large.bin").write_bytes(os.urandom(1_000_000))
    pinned = benchmark.commit()
    (benchmark.data / "video0.mp4").write_text("a later clip")
    benchmark.commit()
    monkeypatch.setenv("GIT_TRACE_PACKFILE", str(received := tmp_path / "received"))
    benchmark.get(pinned)
    assert {clip.name: clip.read_text() for clip in benchmark.folder.iterdir()} == {n: n for n in clips.NAMES}
    assert 0 < received.stat().st_size < 10_000
    assert os.listdir(benchmark.folder.parent) == ["clips"]
    assert f"--video-dir {benchmark.folder}" in capsys.readouterr().out


def test_an_empty_folder_is_filled_and_a_full_one_needs_no_repository(benchmark, tmp_path):
    benchmark.folder.mkdir(parents=True)
    benchmark.get(pinned := benchmark.commit())
    (tmp_path / "benchmark").rename(tmp_path / "gone")
    benchmark.get(pinned)
    assert sorted(os.listdir(benchmark.folder)) == clips.NAMES


@pytest.mark.parametrize("missing", ["repository", "commit", "clip", "git"])
def test_a_failure_says_why_and_leaves_nothing(benchmark, tmp_path, monkeypatch, missing):
    if missing == "clip":
        (benchmark.data / "video9.mp4").unlink()
    pinned = benchmark.commit()
    if missing == "repository":
        (tmp_path / "benchmark").rename(tmp_path / "gone")
    if missing == "git":
        monkeypatch.setenv("PATH", str(tmp_path))
    cause = {"repository": "benchmark", "commit": "1" * 40, "clip": "video9.mp4", "git": "'git'"}[missing]
    with pytest.raises(SystemExit, match=f"(?s)No clips were saved.*\n.*{cause}"):
        benchmark.get("1" * 40 if missing == "commit" else pinned)
    assert os.listdir(benchmark.folder.parent) == []


def test_a_folder_of_other_clips_is_kept(benchmark):
    benchmark.folder.mkdir(parents=True)
    (benchmark.folder / "video0.mp4").write_text("mine")
    with pytest.raises(SystemExit, match="not the ten clips"):
        benchmark.get(benchmark.commit())
    assert [clip.read_text() for clip in benchmark.folder.iterdir()] == ["mine"]
