"""The manual's examples, the notebooks and the built package all run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from torchface.commands.main import build_parser
from torchface.config import load_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(find_code_blocks(page, "python"))
    assert "assert" in code  # every example must check its result
    exec(compile(code, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_configs_parse_and_link_targets_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in "\n".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if command := re.search(r"(?:^torchface |\b(?=(?:evaluate|train)\.py ))(.*)", line):
            arguments = shlex.split(command[1], comments=True)
            options = build_parser().parse_args([arguments[0].removesuffix(".py"), *arguments[1:]])
            assert "config" not in options or load_config(options.config, options.overrides)
    for text in find_code_blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert load_config(tmp_path / "example.yaml")
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.slow
def test_notebooks_run_and_produce_a_figure(path, tmp_path):
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


def test_a_built_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target=site"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], cwd=tmp_path, check=True)
    assert (tmp_path / "site/torchface/py.typed").exists()
    assert (tmp_path / "site/torchface/configs/quickstart.yaml").exists()
    command = [
        tmp_path / "site/bin/torchface",
        "evaluate",
        "quickstart",
        "methods=pca",
        "output=run",
    ]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": "site"}, check=True)
    assert (tmp_path / "run/report.html").exists()
