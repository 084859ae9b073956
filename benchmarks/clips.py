"""Get the ten `video_easy` clips of Nicklas Hansen's DMControl Generalization Benchmark, for MSSA's `video` test.

    make clips
    python mssa_sac.py --eval RUN --video-dir clips

Git downloads these files of one commit, and none of the repository's other files or history.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = "https://github.com/nicklashansen/dmcontrol-generalization-benchmark"
COMMIT = "ff9c0aa8d47685ed972414c67f1b7225e37ff85e"
SOURCE = "src/env/data/video_easy"
NAMES = [f"video{i}.mp4" for i in range(10)]


def download(repository: str, commit: str, folder: Path) -> None:
    """The clips gather beside `folder` and then take its name in one step, so it is whole or absent."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".clips-") as work:
        for command in (
            ["init"],
            ["remote", "add", "origin", repository],
            ["fetch", "--depth=1", "--filter=blob:none", "origin", commit],
            ["checkout", commit, "--", *(f"{SOURCE}/{name}" for name in NAMES)],
        ):
            env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}  # GitHub asks for a password if a repository has gone
            subprocess.run(["git", *command], cwd=work, env=env, check=True, capture_output=True, text=True)
        Path(work, SOURCE).rename(folder)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("clips"), help="where the clips go; by default clips/")
    parser.add_argument("--repository", default=REPOSITORY, help="the URL of the benchmark, or of a mirror")
    parser.add_argument("--commit", default=COMMIT, help="the full hash of a commit")
    args = parser.parse_args(argv)
    folder = args.folder.expanduser()
    if not all((folder / name).is_file() for name in NAMES):
        if any(folder.glob("*")):
            sys.exit(f"{folder} holds files, but not the ten clips. Move it away and try again.")
        print(f"Getting ten clips from {args.repository}", flush=True)
        try:
            download(args.repository, args.commit, folder)
        except (subprocess.CalledProcessError, OSError) as error:
            cause = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else error
            sys.exit(f"No clips were saved. This needs git and a connection to {args.repository}.\n{cause}")
    print(f"The clips are in {folder}. Add `--video-dir {folder}` to a command of mssa_sac.py for the video test.")


if __name__ == "__main__":
    main()
