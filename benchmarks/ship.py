"""Copy a finished run without what only training needs, so that it is small enough to keep in git.

    python benchmarks/ship.py RUN agents/walker

Without `--half`, the weights stay the same to the last bit. `command.txt` gets the command that trains the run again.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
import tyro
from gather import command, condense

from mssa_sac import check, load_tensors, run_folder, write_atomically, write_results


def main(run: Path, out: Path, /, half: bool = False) -> None:
    """Copy a finished run without its replay, optimiser and TensorBoard events.

    Args:
        run: the folder of an MSSA or UNREAL run
        out: the folder to write; an agent that was shipped there before is replaced
        half: round the weights to 16 bits. They are then new weights, which have no score until you --eval them
    """
    saved, out = load_tensors((run := run_folder(run)) / "checkpoint.pt"), out.expanduser()
    check((run / "results.json").is_file(), f"{run} has no results.json: finish the run, or --eval it")
    shipped = (out / "command.txt").exists()
    check(shipped or not (out / "checkpoint.pt").exists(), f"{out} holds a run that this would overwrite")
    results = (run / "results.json").read_bytes()
    remake = command(condense(json.loads(results)))

    saved = {key: value for key, value in saved.items() if key not in ("optimizer", "logs")}
    saved["args"] |= {name: None for name in ("run_dir", "resume", "video_dir") if name in saved["args"]}  # local paths
    trained = saved["agent"]
    if half:  # still stored as 32 bits, whose zeros compress well
        saved["agent"] = {name: weight.half().float() for name, weight in trained.items()}
        remake += "  # then the weights were rounded by benchmarks/ship.py --half"
    torch.save(saved, plain := io.BytesIO())  # a zip file, which torch does not compress but can read compressed
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    files = {"command.txt": f"{remake}\n".encode(), "checkpoint.pt": packed.getvalue(), "results.json": results}
    for name, contents in files.items():
        write_atomically(out / name, contents)
    for weights in (trained, saved["agent"]):  # the scores are the trained weights', and move to `history` if rounded
        write_results(out / "results.json", saved | {"agent": weights}, {})
    print(f"Wrote {sum(map(len, files.values())) / 1e6:.1f} MB to {out}. The run's command is: {remake}")


if __name__ == "__main__":
    tyro.cli(main)
