import gc
import os

# Before torch loads, as in the runtime's child process: a BLAS with threads of its own makes attention's last bit
# vary from run to run. The test workers already fill the cores.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import pytest
import torch
from hypothesis import settings

import workbench as wb
from tests import tiny
from tests.stand_ins import phone, vllm  # noqa: F401
from workbench.base.quiet import collect_seldom

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Tracing registers a pretend GPU. If it came before the first backward pass, autograd would start a thread for it,
    # and no forked child could train.
    torch.ones(1, requires_grad=True).backward()
    collect_seldom()
    gc.freeze()  # by now the libraries are imported, and they are most of what each collection would search


def pytest_sessionfinish():
    gc.unfreeze()  # or triton reports its objects as leaks


@pytest.fixture(scope="session", autouse=True)
def shared_store(tmp_path_factory):
    """One store for all tests and workers, so that each graph is lowered once."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_STORE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "store"))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tiny.make_model(), tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def one_block(tmp_path_factory):
    """Quick to lower whole, and of widths that blocks of 64 divide."""
    model = tiny.make_model(num_hidden_layers=1, intermediate_size=128)
    return tiny.save(model, tmp_path_factory.mktemp("models") / "one-block")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Of widths that every preset's groups divide."""
    model = tiny.make_model(num_hidden_layers=1, hidden_size=128, intermediate_size=128)
    return tiny.save(model, tmp_path_factory.mktemp("models") / "wide")


@pytest.fixture
def study(llama):
    return wb.Study(llama)
