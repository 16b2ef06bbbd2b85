import gc
import os

import compliers
import pytest
import tiny
import torch

from bridgelens.experiments.reporting import pages

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The other cores are running tests too.


def pytest_collection_finish():
    """Otherwise each full collection walks all that torch, transformers and Ray have imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def one_thread_for_tiny_models(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if request.node.get_closest_marker("real") else 1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def pages_without_pictures(request, monkeypatch):
    """Figures are still made, but only tests that are marked `draws` wait for their SVG."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setitem(pages._TEMPLATES.filters, "data_url", lambda figure: "data:,")


@pytest.fixture(scope="module")
def three_families():
    """Design B then draws only the scenarios that its planted agents know."""
    with compliers.fewer_families():
        yield


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    """A stock model of each supported family, and the same model loaded."""
    return tiny.pair(request.param)


@pytest.fixture
def llama():
    return tiny.pair("llama")


@pytest.fixture
def gpt2():
    """Absolute positions show the padding faults that rotary ones hide."""
    return tiny.pair("gpt2")
