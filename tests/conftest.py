import os

# Before torch loads, as in the runtime's child process: a BLAS with threads of its own makes attention's last bit
# vary from run to run. The test workers already fill the cores.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import pytest
import torch
from hypothesis import settings

import workbench as wb
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_store(tmp_path_factory):
    """One store for all tests, so that each graph is lowered once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_STORE", str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tiny.make_model(), tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture
def study(llama):
    return wb.Study(llama)
