"""The wheel holds the whole project under one name."""

import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
FOLDERS = ("bridgelens", "designs", "experiments", "probes")
SHIMS = [f"{folder}.pyi" for folder in FOLDERS]
"""These only show mypy where a checkout keeps those packages."""


def test_the_wheel_holds_every_module_and_data_file_and_nothing_else(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    sources = [
        file.relative_to(tmp_path).as_posix()
        for folder in FOLDERS
        for file in (tmp_path / folder).rglob("[!.]*")
        if file.is_file() and file.name not in SHIMS and "__pycache__" not in file.parts
    ]
    assert "designs/ownership/published.csv" in sources

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    packed = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"bridgelens/{name.removeprefix('bridgelens/')}" for name in sources}
