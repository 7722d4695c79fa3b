"""`python3 bootstrap.py ARGS` runs `python ARGS` in `.venv`, which it creates if necessary.

`.venv` has the Python version in `.python-version`, whichever interpreter runs this script. It
holds the runtime dependencies, and the `dev` extra once `-m pytest` or another tool needs it.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
DEVELOPMENT_MODULES = ("pytest", "ruff", "mypy")


def has_python_version(version: str) -> bool:
    """Whether `.venv` has a working interpreter of this `major.minor` version."""
    code = "import sys; print(*sys.version_info[:2], sep='.', end='')"
    return PYTHON.exists() and version == (
        subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout
    )


def create_environment(version: str) -> None:
    """Replace `.venv`. uv finds an interpreter of this version, or downloads one."""
    with tempfile.TemporaryDirectory() as directory:
        install_uv = [sys.executable, "-m", "pip", "install", "--target", directory, "uv"]
        uv = shutil.which("uv") or str(Path(directory, "bin", "uv"))
        try:
            if not shutil.which("uv"):
                subprocess.run(install_uv, capture_output=True, check=True)
            create = [uv, "venv", "--clear", "--no-project", "--python", version, ENVIRONMENT]
            subprocess.run(create, capture_output=True, check=True)
        except subprocess.CalledProcessError:
            sys.exit(f"error: install Python {version} and pip (or uv), then run this again")
    subprocess.run([PYTHON, "-m", "ensurepip", "--default-pip"], stdout=subprocess.DEVNULL)


def install_project(extra: str) -> None:
    """Install the project with `extra`, unless that was done for the current `pyproject.toml`."""
    project = (ROOT / "pyproject.toml").read_bytes()
    markers = [ENVIRONMENT / f"installed{name}.toml" for name in ("", extra)]
    if markers[-1].exists() and markers[-1].read_bytes() == project:
        return
    print(f"Installing torchface{extra} into .venv; torch is a large download.", file=sys.stderr)
    command = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}{extra}"]
    if status := subprocess.call(command):
        sys.exit(status)
    for marker in markers:
        marker.write_bytes(project)


def main(arguments: list[str]) -> int:
    version = (ROOT / ".python-version").read_text().strip()
    if not has_python_version(version):
        create_environment(version)
    is_tool = len(arguments) > 1 and arguments[0] == "-m" and arguments[1] in DEVELOPMENT_MODULES
    is_benchmark = bool(arguments) and Path(arguments[0]).resolve().parent == ROOT / "benchmarks"
    install_project("[dev]" if is_tool or is_benchmark else "")
    return subprocess.call([PYTHON, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
