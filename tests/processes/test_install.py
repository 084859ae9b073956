"""The package, the scripts' headers and the set-up's files agree, and give commands that run."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import MSSA, UNREAL, results

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
REQUIREMENTS = (ROOT / "requirements.txt").read_text().split()
BOTH = pytest.mark.parametrize("script", ["mssa_sac.py", "unreal_a3c.py"])
PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target"]


def name(requirement):
    return canonicalize_name(Requirement(requirement).name)


def header(script):
    comment = re.search(r"(?s)# /// script\n(.*?)# ///", (ROOT / script).read_text())[1]
    return tomllib.loads(re.sub(r"(?m)^# ?", "", comment))


def test_installed_commands_run_outside_the_checkout(tmp_path):
    (source := tmp_path / "source").mkdir()
    for file in ("mssa_sac.py", "unreal_a3c.py", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    placeholder = shutil.copytree(ROOT / ".ci/no-labmaze", tmp_path / "no-labmaze")
    subprocess.run([*PIP, site := tmp_path / "site", placeholder, source], check=True)
    assert len(list(site.glob("labmaze*"))) == 1  # its metadata, and no module
    (site / "labmaze.py").write_text("raise ImportError('Python 3.13 and later have no labmaze')")
    for command, flags in (("mssa-sac", MSSA), ("unreal-a3c", UNREAL)):
        job = [site / "bin" / command, *flags, "--total-timesteps", "20", "--run-dir", command]
        subprocess.run(job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True, timeout=300)
        assert results(tmp_path / command)["step"] >= 20


@BOTH
def test_inline_metadata_lists_what_the_script_imports(script):
    nodes = list(ast.walk(ast.parse((ROOT / script).read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    modules -= {"OpenGL", "pydantic_core", "wandb", "deepmind_lab"}  # two come with other packages, two are optional
    modules |= {"tensorboard", "mujoco"}  # through torch and dm_control
    owners = packages_distributions()
    needed = {module: [line for line in REQUIREMENTS if name(line) in map(name, owners[module])] for module in modules}
    assert all(needed.values()), needed
    assert header(script)["dependencies"] == sorted(line for lines in needed.values() for line in lines)


@BOTH
def test_uv_leaves_out_labmaze_where_it_has_no_wheel(script):
    assert header(script)["requires-python"] == PROJECT["project"]["requires-python"]
    assert header(script)["tool"]["uv"] == PROJECT["tool"]["uv"]
    (labmaze,) = map(Requirement, PROJECT["tool"]["uv"]["override-dependencies"])
    wanted = [minor for minor in range(11, 15) if labmaze.marker.evaluate({"python_version": f"3.{minor}"})]
    assert (labmaze.name, wanted) == ("labmaze", [11, 12])


@pytest.mark.parametrize(("old_venv", "advice"), [(False, "This needs Python 3.14"), (True, "Delete it")])
def test_the_set_up_refuses_another_python(tmp_path, old_venv, advice):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    shutil.copy(ROOT / ".python-version", tmp_path)
    (folder := tmp_path / (".venv/bin" if old_venv else "bin")).mkdir(parents=True)
    for program in ("python", "pip"):
        (folder / program).write_text("#!/bin/sh\necho Python 3.11.7\n")
        (folder / program).chmod(0o755)
    done = subprocess.run(["bash", tmp_path / ".ci/setup", folder / "python"], capture_output=True, text=True)
    assert done.returncode == 1 and advice in done.stderr
    assert (tmp_path / ".venv").exists() == old_venv


def test_the_tested_versions_lie_within_the_requirements():
    lines = (ROOT / ".ci/constraints.txt").read_text().splitlines()
    tested = {name(line): line.split("==")[1] for line in lines if not line.startswith("#")}
    for line in REQUIREMENTS:
        assert tested[name(line)] in Requirement(line).specifier
