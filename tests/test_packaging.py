"""The wheel and the type checker both see all three folders, which reach the package only through a mapping."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ("modeling", "recipes", "tokenizer")


@pytest.fixture
def checkout(tmp_path):
    for name in ("inkgpt", *FOLDERS):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def run_module(folder, *arguments):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True)


def test_the_wheel_holds_every_file_under_one_name_without_the_links(checkout):
    for name in FOLDERS:
        (checkout / "inkgpt" / name).unlink()  # as in a Windows checkout
    files = [path.relative_to(checkout) for name in FOLDERS for path in (checkout / name).rglob("*") if path.is_file()]
    built = run_module(checkout, "build", "--wheel", "--no-isolation")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {
        f"inkgpt/{name}" for name in ("__init__.py", "__main__.py", "py.typed", *map(Path.as_posix, files))
    }


def test_a_planted_type_error_in_each_folder_fails_mypy(checkout):
    for name in FOLDERS:
        (checkout / name / "planted.py").write_text('count: int = "one"\n')
    checked = run_module(checkout, "mypy", "--no-site-packages", "--no-warn-unused-ignores")  # seconds, without torch
    assert checked.returncode == 1
    assert all(f"{name}/planted.py:1: error: Incompatible types" in checked.stdout for name in FOLDERS), checked.stdout
