"""The package as users get it: in an environment with only what it declares, and outside the checkout."""

import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.cli.test_run import SCENE

ROOT = pathlib.Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
HEAVY = r"PIL|casadi|flax|jax.experimental.pallas|llvmlite|matplotlib|meshio|mujoco|scipy|trimesh"


def run(*command, cwd, status=0):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def needed(requirements, found):
    """The installed distributions that these requirements lead to."""
    for requirement in map(Requirement, requirements):
        if requirement.name not in found and (
            not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ):
            found[requirement.name] = importlib.metadata.distribution(requirement.name)
            needed(found[requirement.name].requires or (), found)
    return found


def installed(wheel, folder):
    """The `bin` of a new environment. Its dependencies are links to ours, so that nothing is downloaded."""
    venv.create(folder, symlinks=True)
    packages = pathlib.Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in needed(PROJECT["dependencies"], {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    pip(f"--python={folder / 'bin/python'}", "install", "--no-deps", "--no-index", wheel, cwd=folder)
    return folder / "bin"


def pip(*arguments, cwd):
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, cwd=cwd)


def wheel_of(source, folder):
    pip("wheel", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", source, cwd=folder)
    return next(folder.glob("pallas_sim-*.whl"))


def runs_and_draws_a_scene(programs, folder):
    (folder / "gas.toml").write_text(SCENE)
    assert "grain steps per second" in run(programs / "pallas-sim", "run", "gas.toml", cwd=folder)
    run(programs / "pallas-sim", "show", "gas.run", cwd=folder)
    assert "WebGLRenderer" in (folder / "view.html").read_text(encoding="utf-8")


def test_the_wheel(tmp_path):
    wheel = wheel_of(ROOT, tmp_path)
    names = zipfile.ZipFile(wheel).namelist()
    for ending in ("pallas_sim/py.typed", "licenses/LICENSE", "three/LICENSE", "runtime.ll", "quadruped.xml"):
        assert any(name.endswith(ending) for name in names), ending
    programs = installed(wheel, tmp_path / "env")
    runs_and_draws_a_scene(programs, tmp_path)
    assert f"pallas-sim {PROJECT['version']} " in run(programs / "pallas-sim", "--version", cwd=tmp_path)
    message = run(programs / "pallas-sim", "run", "quadruped", cwd=tmp_path, status=1)
    assert "pip install 'pallas-sim[rigid]'" in message


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_last_commit_from_a_git_url(tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    wheel = wheel_of(f"git+{ROOT.as_uri()}@{commit}", tmp_path)
    runs_and_draws_a_scene(installed(wheel, tmp_path / "env"), tmp_path)


def test_importing_loads_nothing_heavy_beyond_jax():
    ours = "from pallas_sim import learning, particles, rigid"
    code = f"import sys, jax; old = set(sys.modules); {ours}; print(*set(sys.modules) - old)"
    loaded = run(sys.executable, "-c", code, cwd=ROOT).split()
    assert "pallas_sim.particles" in loaded
    assert not [name for name in loaded if re.match(HEAVY, name)]
