"""Fixtures that the tests and the docstring examples share."""

import gc
import os
import shutil
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="cpu, cuda, or auto for both where possible")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # parallel workers share the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # the collector need not scan the imported libraries again


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report leaks at exit


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        choice = metafunc.config.getoption("--device")
        available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        metafunc.parametrize("device", available if choice == "auto" else [choice])


@pytest.fixture(scope="session", autouse=True)
def _initialize_autograd_thread():
    """Bind a CUDA context to autograd's thread. torch warns if its first call is cuBLAS."""
    if torch.cuda.is_available():
        torch.ones(1, device="cuda", requires_grad=True).exp().backward()


@pytest.fixture(autouse=True)
def _seed_generator(doctest_namespace):
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _data_directory():
    if not (directory := os.environ.get("TORCHFACE_DATA")):
        pytest.skip("TORCHFACE_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def weights(_data_directory, tmp_path_factory):
    """The detector's weights, which are also copied to a temporary torch hub cache."""
    if not (path := _data_directory.parent / "models" / "yunet_final.pth").exists():
        pytest.skip(f"{path} is missing")
    torch_home = tmp_path_factory.mktemp("torch")
    (torch_home / "hub/checkpoints").mkdir(parents=True)
    shutil.copyfile(path, torch_home / "hub/checkpoints" / path.name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(torch_home))
        patch.setattr(torch.hub, "_hub_dir", None)
        yield path


@pytest.fixture(scope="session")
def face_sets(_data_directory, weights):
    """The directory of the larger face sets, each with a manifest."""
    return _data_directory
