"""The paths that depend on the hardware: dtypes, kernels, device maps and waiting for a GPU."""

import warnings

import pytest
import tiny
import torch
from oracle import close, differ
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import bridgelens as bl
from bridgelens.engine.passes import kernel
from bridgelens.models import shortcuts
from bridgelens.models.driver import Scoring
from bridgelens.models.restoring import restoring

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
aten = torch.ops.aten

EVERY = "blocks.*.hook_resid_pre"
INPUTS = {"A": [list(range(11, 27)), [21, 22]], "B": [[31, 32, 33], [41, 42, 43, 44]]}
RAMP = torch.linspace(-1, 1, 32)
NORMALISER = bl.Normaliser(RAMP, RAMP + 2, 1.0)
AT_EVERY_LAYER = bl.Graph(
    bl.Splice("B", "A", weight=2, offset=2),
    bl.Steer("A", EVERY, RAMP, gain=0.2),
    bl.Inject("B", "A", read=EVERY, write=EVERY, gain=0.1, transform=NORMALISER),
    bl.Patch("B", "A", EVERY, positions=1, subspace=RAMP),
    bl.Patch("B", "A", "blocks.*.attn.hook_z", positions=0, heads=1),
    bl.Mask("A", 1),
    bl.Record("A", EVERY, "blocks.*.attn.hook_beta", "blocks.*.attn.hook_pattern"),
)


def scores(model, graph=AT_EVERY_LAYER):
    ctx = bl.Context(model, graph)
    ctx.feed(INPUTS)
    ctx.feed({"A": [5], "B": [6]})
    return ctx.score("A", list(range(5, 20)), [[3], [4, 5]]), ctx


def whole_run(model, graph=AT_EVERY_LAYER):
    found, ctx = scores(model, graph)
    ctx.generate("A", "B", max_tokens=2, stop=False)
    ctx.generate("A", max_tokens=2, stop=False, temperature=1.0)
    return torch.cat([found.flatten(), ctx.logits("A").flatten().cpu()])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_near_float32_and_give_float32(tmp_path, llama, dtype):
    model = bl.load(tiny.save(tmp_path, "llama"), dtype=dtype)
    close(scores(model)[0], scores(llama[1])[0], atol=0.15)


@pytest.mark.parametrize("bias_heads", [1, 4])
def test_the_bfloat16_kernel_equals_torchs_attention_and_does_not_tilt_the_link(bias_heads):
    torch.manual_seed(0)
    q = torch.randn(3, 4, 200, 16).bfloat16()
    k, v = torch.randn(2, 3, 2, 250, 16).bfloat16()
    q[..., 0] = k[..., 0] = 10  # Scores lie near 25, where bfloat16 steps by 0.125.
    bias = torch.full((200, 250), -torch.inf).triu(51).repeat(3, bias_heads, 1, 1)
    bias[..., :50] = torch.tensor(2.0).log()
    bias[1, -1, :, 20:50] = -torch.inf
    reading = kernel.Reading(k.split([50, 200], 2), v.split([50, 200], 2), bias, spliced=50)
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
    reading = kernel.Reading(k.split(widths, 2), v.split(widths, 2), bias, spliced=50)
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


@pytest.mark.parametrize("wide", [None, shortcuts._wide_product()], ids=["sliced", "this CPU's"])
@pytest.mark.parametrize("layer", [torch.nn.Linear(300, 256), Conv1D(256, 300)])
def test_faster_products_equal_plain_ones_and_are_taken_off_again(monkeypatch, layer, wide):
    monkeypatch.setattr(shortcuts, "_mkl_on_amd", lambda: True)
    monkeypatch.setattr(shortcuts, "_wide_product", lambda: wide)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    x = torch.randn(2, 3, 600)[..., ::2].contiguous()

    @restoring
    @torch.no_grad()
    def faster():
        shortcuts.replace_forwards(shortcuts.faster_products([layer]))
        layer.bias.normal_()
        assert "forward" in vars(layer)
        return layer(x)

    found = faster()
    assert "forward" not in vars(layer)
    close(found, layer(x).detach(), atol=1e-5)


def test_a_model_that_a_device_map_spreads_gives_the_same_numbers(tmp_path, llama):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    places |= {"model.norm": "cpu", "lm_head": "cpu"}
    spread = AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path, "llama"), device_map=places, offload_folder=tmp_path / "offload"
    )
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta
    close(whole_run(bl.load(spread)), whole_run(llama[1]))


class Waits(TorchDispatchMode):
    """Counts the operations that would wait for a GPU, with the meta device standing in for one."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, args[0] if args else None
        is_there = getattr(first, "is_meta", False)
        if op is aten._local_scalar_dense.default and is_there:
            self.count += 1
            return 0
        if op is aten._to_copy.default and kwargs.get("device", first.device) != first.device:
            self.count += is_there or not kwargs.get("non_blocking")
            if is_there:
                return torch.ones(first.shape, dtype=kwargs.get("dtype", first.dtype))
        if op in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default) and is_there:
            self.count += any(at is not None and not at.is_meta for at in args[1])
        self.count += op is aten.lift_fresh.default and is_there
        return op(*args, **kwargs)


def waits_on_meta(layers, graph):
    stock = tiny.hf("qwen3", num_hidden_layers=layers)
    model = bl.load(stock)
    stock.to("meta")
    with Waits() as waits:
        whole_run(model, graph)
    return waits.count


@pytest.mark.parametrize("graph", [bl.Graph(bl.Splice("B", "A")), AT_EVERY_LAYER])
def test_no_layer_waits_for_the_device(graph):
    assert waits_on_meta(1, graph) == waits_on_meta(3, graph)


def test_a_wait_in_each_layer_is_seen():
    graph = bl.Graph(bl.Hook("A", EVERY, lambda x, hook: x + x[0, 0, 0].item()))
    assert waits_on_meta(1, graph) < waits_on_meta(3, graph)


@needs_cuda
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cuda_gives_the_cpus_numbers(family):
    model, graph = bl.load(tiny.hf(family).cuda()), bl.Graph(bl.Splice("B", "A", weight=2))
    for each in (graph, *[AT_EVERY_LAYER] * (family != "gpt2")):
        close(whole_run(model, each), whole_run(tiny.chat_model(family), each), atol=1e-3)
    differ(whole_run(model, graph), whole_run(model, bl.Graph()))


@needs_cuda
def test_no_layer_waits_for_cuda():
    def waits(layers):
        model = bl.load(tiny.hf("qwen3", num_hidden_layers=layers).cuda())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                whole_run(model)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert 0 < waits(1) == waits(3)


@needs_cuda
@pytest.mark.parametrize("bias_heads", [1, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_heads_under_a_bias_reach_a_fused_cuda_kernel(dtype, bias_heads):
    torch.manual_seed(0)
    q = torch.randn(2, 32, 45, 128, dtype=dtype, device="cuda")
    k, v = torch.randn(2, 2, 8, 301, 128, dtype=dtype, device="cuda")
    bias = torch.randn(2, bias_heads, 45, 301) + torch.full((45, 301), -torch.inf).triu(257)
    reading = kernel.Reading(k.split(200, 2), v.split(200, 2), bias.cuda())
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


@needs_cuda
@pytest.mark.parametrize("places", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_links_are_fitted_and_trained_between_any_devices_as_on_the_cpu(places):
    texts = torch.randint(3, 300, (40, 30), generator=torch.Generator().manual_seed(0)).tolist()

    def losses(here, there):
        target = bl.load(tiny.hf("qwen3").to(here), tokenizer=tiny.tokenizer())
        models = {"A": target, "B": bl.load(tiny.hf("llama").to(there))}
        translator = bl.Translator.fit(models["B"], target, texts, progress=False)
        mark = bl.Mark.blank(target, ["The apple and the river"], [["apple"]], [["river"]], ["Sam"])
        mark = mark.of(target, "Lee")
        fuser = bl.Fuser.blank(models["B"], target, 8)
        fuser.gates.data.fill_(50)  # Each device draws its own gates.

        def loss(graph, _):
            ctx = bl.Context(models)
            ctx.feed(INPUTS)
            return -ctx.fork(graph, grad=True).score("A", [5, 6], [[7]])

        edges = bl.Splice("B", "A", transform=(translator, mark)), bl.Rewrite("B", "A", fuser)
        how = {"held_out": [0], "steps": 2, "rate": 1e-3, "progress": False}
        found = [bl.train(models, bl.Graph(edge), loss, [0], **how).losses for edge in edges]
        return torch.tensor([one["held_out"].tolist() for one in found])

    found = losses(*places)
    close(found, losses("cpu", "cpu"), atol=0.01)
    assert (found[:, 1] < found[:, 0]).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_two_gpus_gives_the_cpus_numbers(tmp_path, llama):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], 1)
    spread = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path, "llama"), device_map=places)
    close(whole_run(bl.load(spread)), whole_run(llama[1]), atol=1e-3)
