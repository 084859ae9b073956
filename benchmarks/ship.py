"""Copy a finished run without what only training needs, so that it is small enough to keep in git.

    python benchmarks/ship.py RUN agents/walker

The weights stay the same to the last bit. `command.txt` gets the command that trains the run again.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
import tyro
from gather import command, condense

from mssa_sac import check, load_tensors, run_folder, write_atomically


def main(run: Path, out: Path, /) -> None:
    """Copy a finished run without its replay, optimiser and TensorBoard events.

    Args:
        run: the folder of an MSSA or UNREAL run
        out: the folder to write; an agent that was shipped there before is replaced
    """
    saved, out = load_tensors((run := run_folder(run)) / "checkpoint.pt"), out.expanduser()
    check((run / "results.json").is_file(), f"{run} has no results.json: finish the run, or --eval it")
    shipped = (out / "command.txt").exists()
    check(shipped or not (out / "checkpoint.pt").exists(), f"{out} holds a run that this would overwrite")
    results = (run / "results.json").read_bytes()
    remake = command(condense(json.loads(results)))

    saved = {key: value for key, value in saved.items() if key not in ("optimizer", "logs")}
    saved["args"] |= {name: None for name in ("run_dir", "resume", "video_dir") if name in saved["args"]}  # local paths
    torch.save(saved, plain := io.BytesIO())  # a zip file, which torch does not compress but can read compressed
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    files = {"command.txt": f"{remake}\n".encode(), "checkpoint.pt": packed.getvalue(), "results.json": results}
    for name, contents in files.items():
        write_atomically(out / name, contents)
    print(f"Wrote {sum(map(len, files.values())) / 1e6:.1f} MB to {out}. The run's command is: {remake}")


if __name__ == "__main__":
    tyro.cli(main)
