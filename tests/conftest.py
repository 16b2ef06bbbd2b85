import functools

import pytest
import tiny
import torch

import bridgelens as bl


@pytest.fixture(autouse=True, scope="session")
def one_thread_for_tiny_models():
    torch.set_num_threads(1)


@functools.cache
def loaded(family):
    stock = tiny.hf(family)
    return stock, bl.load(stock, tokenizer=tiny.tokenizer())


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    """A stock model of each supported family, and the same model loaded."""
    return loaded(request.param)


@pytest.fixture
def llama():
    return loaded("llama")


@pytest.fixture
def gpt2():
    """Absolute positions show the padding faults that rotary ones hide."""
    return loaded("gpt2")
