"""The paths that depend on the hardware: dtypes, kernels, device maps and waiting for a GPU."""

import warnings

import pytest
import tiny
import torch
from on_devices import INPUTS, every_edge, on, whole_run
from oracle import close
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import bridgelens as bl
from bridgelens.engine.passes import kernel
from bridgelens.models import products
from bridgelens.models.backend import Scoring
from bridgelens.models.cpu_optimisations import replace_forwards
from bridgelens.models.restoring import restoring

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_near_float32_and_give_float32(tmp_path, llama, dtype):
    model = bl.load(tiny.save(tmp_path, "llama"), dtype=dtype)
    scores = (whole_run(each, every_edge())[:4] for each in (model, llama[1]))
    close(*scores, atol=0.15)


@pytest.mark.parametrize("bias_heads", [1, 4])
def test_the_bfloat16_kernel_equals_torchs_attention_and_does_not_tilt_the_link(bias_heads):
    torch.manual_seed(0)
    q = torch.randn(3, 4, 200, 16).bfloat16()
    k, v = torch.randn(2, 3, 2, 250, 16).bfloat16()
    q[..., 0] = k[..., 0] = 10  # Scores lie near 25, where bfloat16 steps by 0.125.
    bias = torch.full((200, 250), -torch.inf).triu(51).repeat(3, bias_heads, 1, 1)
    bias[..., :50] = torch.tensor(2.0).log()
    bias[1, -1, :, 20:50] = -torch.inf
    reading = kernel.KeyBlocks(k.split([50, 200], 2), v.split([50, 200], 2), bias, spliced=50)
    z, beta = kernel.attend(q, reading, Scoring(0.25), with_share=True)

    pattern = (q.float() @ k.float().repeat_interleave(2, 1).mT / 4 + bias).softmax(-1)
    close(z.float(), pattern @ v.float().repeat_interleave(2, 1), atol=0.1)
    close(beta, pattern[..., :50].sum(-1).mT, atol=0.03)
    close(beta.mean(), pattern[..., :50].sum(-1).mean(), atol=0.002)


@pytest.mark.parametrize("with_share", [False, True])
@pytest.mark.parametrize("bias_heads", [1, 4])
def test_joined_blocks_and_gathered_branches_equal_torchs_attention(bias_heads, with_share):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(3, 4, 165, 16), torch.randn(2, 3, 2, 235, 16)
    tree = torch.block_diag(torch.ones(5, 5), *torch.ones(4, 40, 40))
    tree[:, :5] = 1
    bias = torch.cat([torch.ones(165, 70), tree.tril()], 1).log().repeat(3, bias_heads, 1, 1)
    bias[..., :50] = torch.tensor(2.0).log()
    bias[1, -1, :, 20:50] = -torch.inf
    widths = [10, 10, 30, 12, 8, 165]
    reading = kernel.KeyBlocks(k.split(widths, 2), v.split(widths, 2), bias, spliced=50)
    z, beta = kernel.attend(q, reading, Scoring(0.25), with_share)

    pattern = (q @ k.repeat_interleave(2, 1).mT / 4 + bias).softmax(-1)
    close(z, pattern @ v.repeat_interleave(2, 1), atol=1e-5)
    if with_share:
        close(beta, pattern[..., :50].sum(-1).mT, atol=1e-5)
    plan = reading.plans[with_share]
    assert len(plan) < len(widths)
    assert any(torch.is_tensor(keys) for _, keys, _ in plan[-1][1])


def test_the_fused_kernel_of_other_devices_agrees_with_the_cpus(llama, monkeypatch):
    graph = bl.Graph(bl.Splice("B", "A", weight=2))
    expected = whole_run(llama[1], graph)
    monkeypatch.setattr(kernel, "_CPU_FLASH", None)
    close(whole_run(llama[1], graph), expected)


@pytest.mark.parametrize("wide", [None, products.wide_product()], ids=["sliced", "this CPU's"])
@pytest.mark.parametrize("layer", [torch.nn.Linear(300, 256), Conv1D(256, 300)])
def test_faster_products_equal_plain_ones_and_are_taken_off_again(monkeypatch, layer, wide):
    monkeypatch.setattr(products, "mkl_on_amd", lambda: True)
    monkeypatch.setattr(products, "wide_product", lambda: wide)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    x = torch.randn(2, 3, 600)[..., ::2].contiguous()

    @restoring
    @torch.no_grad()
    def faster():
        replace_forwards(products.faster_products([layer]))
        layer.bias.normal_()
        assert "forward" in vars(layer)
        return layer(x)

    found = faster()
    assert "forward" not in vars(layer)
    close(found, layer(x).detach(), atol=1e-5)


needs_onednn = pytest.mark.skipif(not products.wide_product(), reason="needs AVX-512")


@needs_onednn
@pytest.mark.parametrize("layer", [torch.nn.Linear(300, 256), Conv1D(256, 300)])
def test_a_faster_product_with_frozen_weights_has_the_plain_ones_gradients(monkeypatch, layer):
    monkeypatch.setattr(products, "mkl_on_amd", lambda: True)
    x = torch.randn(2, 3, 300, generator=torch.manual_seed(0), requires_grad=True)
    faster = products.faster_products([layer.requires_grad_(False)])[layer]

    def gradients(forward):
        y = forward(x).mul_(2)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x, retain_graph=True)
        (flat,) = torch.autograd.grad(forward(x).sum(), x)
        (several,) = torch.autograd.grad(y, x, torch.stack([y, y.sin()]), is_grads_batched=True)
        return torch.stack([first, second, flat, *several]).detach()

    assert "Frozen" in faster(x).grad_fn.name()
    close(gradients(faster), gradients(layer), atol=1e-4)


@needs_onednn
def test_attention_by_onednn_agrees_with_the_flash_kernel(llama, monkeypatch):
    graph = bl.Graph(bl.Splice("B", "A", weight=2), bl.Record("A", "blocks.*.attn.hook_beta"))
    calls, attend = [], kernel.attend_with_onednn

    def scored():
        ctx = bl.Context(llama[1])
        ctx.feed({"A": [[5, 6, 7], [8]], "B": [[9], [10, 11, 12, 13]]})
        scores, cache = ctx.fork(graph).score("A", list(range(20, 60)), [[3], [4]], cache=True)
        return torch.cat([scores.flatten(), *(x.flatten() for x in cache.values())])

    expected = scored()
    monkeypatch.setattr(kernel, "attend_with_onednn", lambda *a: calls.append(a) or attend(*a))
    for name, value in {"mkl_on_amd": lambda: True, "_FEWEST_SCORES": 0, "_MOST_SCORES": 0}.items():
        monkeypatch.setattr(products, name, value)
    close(scored(), expected)
    assert calls


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_bfloat16_product_is_rounded_once_and_leaves_onednn_on(monkeypatch, tokens):
    monkeypatch.setattr(products, "mkl_on_amd", lambda: True)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(300, 256).bfloat16(), torch.randn(1, tokens, 300).bfloat16()
    found = products.faster_products([layer])[layer](x)
    assert torch.backends.mkldnn.enabled
    exact = x.double() @ layer.weight.double().T + layer.bias.double()
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-5)


def test_a_model_that_a_device_map_spreads_gives_the_same_numbers(tmp_path, llama):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    places |= {"model.norm": "cpu", "lm_head": "cpu"}
    spread = AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path, "llama"), device_map=places, offload_folder=tmp_path / "offload"
    )
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta
    close(whole_run(bl.load(spread), every_edge()), whole_run(llama[1], every_edge()))


@needs_cuda
def test_a_decoding_step_waits_for_cuda_once():
    def waits(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                ctx.fork().generate("A", max_tokens=steps, stop=False)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    ctx = bl.Context(on("cuda"), every_edge())
    ctx.feed(INPUTS)
    waits(1)
    assert waits(6) - waits(2) == 4


@needs_cuda
@pytest.mark.parametrize("bias_heads", [1, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_heads_under_a_bias_reach_a_fused_cuda_kernel(dtype, bias_heads):
    torch.manual_seed(0)
    q = torch.randn(2, 32, 45, 128, dtype=dtype, device="cuda")
    k, v = torch.randn(2, 2, 8, 301, 128, dtype=dtype, device="cuda")
    bias = torch.randn(2, bias_heads, 45, 301) + torch.full((45, 301), -torch.inf).triu(257)
    reading = kernel.KeyBlocks(k.split(200, 2), v.split(200, 2), bias.cuda())
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        z = kernel.attend(q, reading, Scoring(0.09))[0]
    q, k, v = (x.float().repeat_interleave(32 // x.shape[1], 1) for x in (q, k, v))
    expected = (q @ k.mT * 0.09 + bias.cuda()).softmax(-1) @ v
    close(z.float(), expected, atol=1e-4 if dtype == torch.float32 else 0.05)


@needs_cuda
def test_cuda_memory_does_not_grow_with_the_square_of_the_length():
    model = bl.load(tiny.hf("qwen3", max_position_embeddings=2**15).cuda())

    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        bl.Context(model).feed({"A": [5] * length})
        return torch.cuda.max_memory_allocated() - resting

    assert peak(2**15) < 6 * peak(2**13)
