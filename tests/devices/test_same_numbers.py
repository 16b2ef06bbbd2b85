"""On one device, or split over two, the core, the probes and the studies give the CPU's numbers."""

import nnsight
import numpy as np
import pinned
import pytest
import stand_in
import tiny
import torch
from on_devices import (
    EVERY,
    FIRST,
    INPUTS,
    RAMP,
    SECOND,
    every_edge,
    needs_a_device,
    needs_the_stand_in,
    needs_two_devices,
    on,
    split,
    whole_run,
)
from oracle import close, differ

import bridgelens as bl
from bridgelens import experiments, probes
from bridgelens.models import precision
from bridgelens.utils import devices

pytestmark = needs_a_device
SITE = "blocks.2.hook_resid_pre"


@pytest.fixture(
    scope="module",
    params=[
        "one device",
        pytest.param("two devices", marks=needs_two_devices),
        pytest.param("no float64", marks=needs_the_stand_in),
    ],
)
def model(request, tmp_path_factory):
    if request.param == "two devices":
        yield split(tmp_path_factory.mktemp("model"))
    elif request.param == "one device":
        yield on(SECOND)
    else:
        answers = devices.has_float64, precision._widens_itself
        with stand_in.like_mps():
            for remembered in answers:
                remembered.cache_clear()
            yield on(FIRST)
        for remembered in answers:
            remembered.cache_clear()


def test_logits_and_activations_stay_on_the_device_and_scores_come_to_the_cpu(model):
    ctx = bl.Context(model, bl.Graph(bl.Record("A", SITE)))
    ctx.feed({"A": [3, 4]})
    assert ctx.logits("A").device == ctx.cache("A")[SITE].device == model.device
    assert ctx.score("A", [5], [[6], [7]]).is_cpu and ctx.logprobs("A", [5, 6]).is_cpu


def same(model, work, atol=1e-3):
    """`work(model)` gives tensors, wherever it leaves them."""
    found, expected = ([x.detach().cpu() for x in work(each)] for each in (model, on("cpu")))
    close(found, expected, atol=atol)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family(family):
    graph = every_edge(offset=0 if family == "gpt2" else 2)
    found = whole_run(model := on(FIRST, family), graph)
    close(found, whole_run(tiny.chat_model(family), graph), atol=1e-3)
    differ(found, whole_run(model, bl.Graph()))


@pytest.mark.parametrize("home", ["cpu", FIRST])
def test_every_edge_and_its_gradients_wherever_its_tensors_lie(model, home):
    def work(model):
        leaves = []

        def place(x):
            leaves.append(x.to("cpu" if model.device.type == "cpu" else home).requires_grad_())
            return leaves[-1]

        found = whole_run(model, every_edge(place), grad=True)
        copies = every_edge(lambda x: place(x).detach())
        return found, whole_run(model, copies), *torch.autograd.grad(found[:8].sum(), leaves[:7])

    same(model, work)


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_sixteen_bits_give_float32_logits(model, kind, tmp_path):
    rounded = bl.load(tiny.save(tmp_path, "llama"), dtype=kind, device=model.device)
    ctx = bl.Context(rounded, bl.Graph(bl.Record("A", "unembed.hook_in", positions=-1)))
    ctx.feed(INPUTS)
    table = rounded.module.lm_head.weight.detach().cpu().float()
    close(ctx.logits("A").cpu(), ctx.cache("A")["unembed.hook_in"][:, 0].cpu().float() @ table.T)


def test_the_full_check_passes(model):
    assert set(bl.check(model).set_index("check")["status"].drop("PatchState")) == {"exact"}


@pytest.mark.parametrize(("site", "by"), [("resid_pre", "position"), ("z", "head")])
def test_sweeps(model, site, by):
    clean, corrupted = [[5, 6, 7, 8], [9, 10, 11]], [[5, 16, 7, 8], [19, 10, 11]]
    how = {"answers": (3, 4), "by": by}
    same(model, lambda m: [torch.tensor(bl.sweep(m, clean, corrupted, site, **how).to_numpy())])


def test_a_caches_analyses_and_gradients(model):
    sites = "hook_embed", EVERY, "blocks.2.hook_resid_post", "blocks.*.attn.hook_z"
    sites += "blocks.*.hook_attn_out", "blocks.*.hook_mlp_out"

    def work(model):
        ctx = bl.Context(model, bl.Graph(bl.Record("A", *sites, positions=-1)), grad=True)
        ctx.feed(INPUTS)
        ctx.logits("A")[:, 9].sum().backward()
        cache = ctx.cache("A")
        parts = cache.get_full_resid_decomposition(expand_neurons=False)
        patched = bl.Context(model, bl.Graph(bl.Patch(cache, "A", EVERY, positions=-1)))
        return (
            cache.accumulated_resid(apply_ln=True),
            cache.decompose_resid(),
            cache.logit_attrs(parts, torch.tensor([9, 10]), incl_bias=True),
            torch.stack([cache["resid_pre", layer].grad for layer in range(3)]),
            patched.logits("A", INPUTS["B"]),
        )

    same(model, work)


def test_a_logit_lens_through_the_bridge(model):
    def work(model):
        cache = bl.Context(model).read("A", INPUTS["A"], EVERY, "blocks.2.hook_resid_post")
        bridge = model.bridge()
        stream = cache.accumulated_resid(apply_ln=True, pos_slice=0)
        return stream.to(bridge.W_U.device) @ bridge.W_U, model.embeddings

    same(model, work)


def test_a_circuit_is_found_and_tested(model):
    task = {
        "clean": [[5, 6, 7, 8], [9, 7]],
        "corrupted": [[5, 16, 7, 8], [3, 7]],
        "answers": (3, 4),
    }

    def work(model):
        edges = bl.edge_attribution(model, steps=1, **task).sort_values(["source", "target"])
        kept = bl.faithfulness(model, edges=edges[::2], **task)
        return torch.tensor(edges["score"].tolist()), torch.tensor(kept)

    same(model, work)


def test_a_subspace_is_trained(model):
    def work(model):
        ctx = bl.Context(model)
        ctx.feed(INPUTS)

        def loss(graph, token):
            fork = ctx.fork(graph, grad=True)
            fork.feed({"B": [token]})
            return fork.score("A", [token], [[7], [8]]).diff()

        patch = bl.Patch("B", "A", SITE, positions=-1, subspace=RAMP.clone().requires_grad_())
        done = bl.train(model, bl.Graph(patch), loss, [5], held_out=[5], steps=2, progress=False)
        return done.graph.edges[0].subspace, loss(done.graph, 6)

    same(model, work)


@pytest.mark.parametrize("error", [True, False])
def test_an_sae_that_stays_on_the_cpu(model, error):
    torch.manual_seed(0)
    sae, features = torch.nn.Module(), f"{SITE}.hook_sae_acts_post"
    sae.encode, sae.decode = torch.nn.Linear(32, 8), torch.nn.Linear(8, 32)

    def work(model):
        ctx = bl.Context(model, bl.Graph(bl.SAE("A", SITE, sae, error=error)))
        found = ctx.read("A", INPUTS["A"], features, positions=-1)[features]
        turned_up = bl.Ablate("A", features, units=2, to=found[0, 0, 2] + 5, positions=1)
        return found, ctx.fork(ctx.graph + turned_up).logits("A", INPUTS["A"])

    same(model, work)


def test_chats_and_edges_that_select_their_text(model, tmp_path):
    def said(role, *texts):
        return [text and [{"role": role, "content": text}] for text in texts]

    def work(model):
        vectors = bl.steering_vector(model, ["apple"], ["river"], "blocks.1:.hook_resid_pre")
        lemon = bl.Role("tool") & bl.Span("lemon", missing="skip")
        graph = bl.Graph(
            bl.Steer("A", SITE, vectors[SITE], positions=lemon),
            bl.Ablate("A", SITE, subspace=vectors[SITE], to=vectors[SITE], positions=slice(1, 3)),
            bl.Mask("A", bl.Span(["tower", "needle"]), positions=-1, layers=[1, 2]),
        )
        graph.save(tmp_path / "graph")
        assert bl.Graph.load(tmp_path / "graph") == graph
        ctx = bl.Context(model, graph)
        ctx.feed({"A": said("user", "The tower", "A silver needle"), "B": "My word is lemon."})
        ctx.feed({"A": said("tool", None, "A lemon")})
        written = ctx.generate("A", max_tokens=2, stop=False)["A"]
        asked = ctx.fork(bl.addressed("A", {"B": "Robin"})).score("A", " Robin's", [" lemon"])
        return torch.tensor(written.logprobs), asked

    same(model, work)


def test_live_links_under_hooks_and_a_trace(model):
    def silence_head(z, hook):
        z[:, :, 3] = 0

    def work(model):
        ctx = bl.Context(model)
        ctx.feed(INPUTS)
        loop = ctx.fork(bl.Graph(*(bl.Splice(*ends, live_weight=1) for ends in ("BA", "AB"))))
        beside = loop.score("A", [5, 6], [[7, 8]], alongside=["B"])
        with loop.hooks("A").hooks(fwd_hooks=[("blocks.1.attn.hook_z", silence_head)]):
            hooked = loop.score("A", [5], [[7]])
        with loop.trace(loop.generate, "B", "A", max_tokens=2, stop=False) as tracer:
            sent = nnsight.save([])
            for _ in tracer.iter[:2]:
                sent.append(tracer["B"].blocks[2].hook_resid_post.output)
                tracer["A"].blocks[1].hook_resid_post.output += 0.1 * sent[-1]
        return beside, hooked, *sent, loop.logits("A")

    same(model, work)


def by_place(keys, values, index, row):
    return keys, values * (index + row)[:, None, None, None]


def test_placed_memories_rewrites_hooks_modules_and_grids(model):
    torch.manual_seed(0)
    module = torch.nn.Linear(32, 32)
    edges = [
        bl.Splice("B", "A", place="before"),
        bl.Splice("B", "A", place="after", transform=by_place),
        bl.Splice("B", "A", live_weight=1, heads=[0, 3], span=[0, 1]),
        bl.Rewrite("B", "A", lambda own, other, layer: (own[0], own[1] + other[1].mean())),
        bl.Hook("A", EVERY, lambda x, hook: x * (hook.ctx["positions"] % 2)[..., None]),
        bl.Inject("B", "A", read="hook_embed", write=EVERY, transform=module),
        bl.Steer("A", "blocks.*.hook_q_input", RAMP, positions=-1),
        bl.Ablate("A", "blocks.*.attn.hook_result", heads=1),
        bl.Ablate("A", "blocks.*.attn.hook_pattern", units=0),
        bl.Ablate("A", "blocks.*.mlp.hook_post", units=[1, 2]),
    ]

    def work(model):
        ctx = bl.Context(model)
        ctx.feed(INPUTS)
        ctx.feed({"A": RAMP[None]})
        table = bl.grid(
            ctx, lambda n: edges[n], lambda fork: fork.score("A", [5, 6], [[7]])[:, 0], n=range(10)
        )
        vector = bl.steering_vector(model, INPUTS["A"], INPUTS["B"], SITE)
        noise = bl.Steer("A", "hook_embed", RAMP.expand(2, 2, 32).flip(2), positions=[0, 1])
        noised = bl.Context(model, bl.Graph(noise)).logprobs("A", INPUTS["B"])
        return torch.tensor(table["value"]), vector, noised.nan_to_num()

    same(model, work)


def test_forks_that_join_at_different_layers(model):
    def work(model):
        ctx = bl.Context(model)
        ctx.feed(INPUTS)
        edges = [bl.Steer("A", f"blocks.{n}.hook_resid_post", RAMP) for n in range(3)]
        forks = [ctx.fork(bl.Graph(edge)) for edge in edges]
        bl.together(*forks).feed({"A": [5, 6]})
        return [fork.score("A", [7], [[8]]) for fork in forks]

    same(model, work)


def test_links_are_fitted_trained_saved_and_loaded(model, tmp_path):
    texts = torch.randint(3, 300, (40, 30), generator=torch.Generator().manual_seed(0)).tolist()

    def work(target):
        models = {"A": target, "B": on("cpu" if target.device.type == "cpu" else FIRST, "qwen3")}
        translator = bl.Translator.fit(models["B"], target, texts, progress=False)
        mark = bl.Mark.blank(target, ["The apple and the river"], [["apple"]], [["river"]], ["Sam"])
        fuser = bl.Fuser.blank(models["B"], target, 8)
        fuser.gates.data.fill_(50)  # Each device draws its own gates.

        def loss(graph, _):
            ctx = bl.Context(models)
            ctx.feed(INPUTS)
            return -ctx.fork(graph, grad=True).score("A", [5, 6], [[7]])

        marked = bl.Splice("B", "A", transform=(translator, mark.of(target, "Lee")))
        for edge in (marked, bl.Rewrite("B", "A", fuser)):
            path = tmp_path / f"{type(edge).__name__} on {target.device.type}"
            how = {"held_out": [0], "steps": 2, "rate": 1e-3, "progress": False, "path": path}
            losses = bl.train(models, bl.Graph(edge), loss, [0], **how).losses["held_out"]
            [loaded] = graph = bl.Graph.load(path)
            yield from (torch.tensor(losses), loss(graph, 0))
            assert losses[1] < losses[0]
            for module in loaded.transform if edge is marked else [loaded.fn]:
                assert {x.device for x in module.state_dict().values()} == {target.device}

    same(model, work, atol=0.02)


def test_probes(model):
    words = tiny.WORDS.split()[:40]
    texts = [f"{first} {word}" for first in ("apple", "river") for word in words]
    labels = [text.split()[0] for text in texts]

    def work(model):
        found = probes.collect(model, texts, ["blocks.0.hook_resid_post", SITE])
        result = probes.train(found[SITE], labels, probe="ridge")
        erased = probes.erasure(model, found, SITE, labels, split=result.split)
        blank = probes.collect(probes.untrained(model), texts, SITE, at="tokens")[SITE]
        patch = bl.Patch("B", "A", SITE, positions=-1, subspace=result.subspace)
        ctx = bl.Context(model, bl.Graph(patch, bl.Record("A", SITE, positions=-1)))
        ctx.feed({"A": texts[0], "B": texts[-1]})
        is_river = result.probe.predict(ctx.cache("A")[SITE][:, 0]) == "river"
        numbers = found[SITE], result.accuracy, erased.estimates["estimate"], blank, is_river
        return [torch.tensor(np.array(x)) for x in numbers]

    same(model, work, atol=0.01)


def test_a_probe_of_chats_monitors_a_generation(model, tmp_path):
    labels = ["apple", "river"] * 20
    chats = [
        [{"role": "user", "content": word}, {"role": "assistant", "content": f"{label} {word}"}]
        for word, label in zip(tiny.WORDS.split(), labels, strict=False)
    ]

    def work(model):
        out = tmp_path / model.device.type
        found = probes.collect(model, chats, SITE, at="message", pool="none", out=out)[SITE]
        probe = probes.train(found, labels, probe="rolling", positive="apple", controls=1).probe
        ctx = bl.Context(model, bl.Graph(probes.monitor(probe, "A", SITE, stop_above=1e9)))
        ctx.feed({"A": [chat[:1] for chat in chats[:2]]})
        return [torch.tensor(ctx.generate("A", max_tokens=4, stop=False)["A"].scores)]

    same(model, work, atol=0.01)


STUDIES = ["ownership", "channels", "localize", "cue-mediation", "conflict-patching"]


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_gives_its_pinned_rows(name, tmp_path):
    rows = pinned.computed_by(pinned.small_run(name, tmp_path, on(FIRST, "qwen3")))["rows"]
    assert list(pinned.differences(rows, pinned.read(name)["rows"]))[:10] == []


def test_a_study_runs_on_any_layout(model, tmp_path):
    def rows(model):
        how = {"n": 4, "settings": pinned.SMALL["ownership"], "progress": False}
        out = tmp_path / model.device.type
        return pinned.computed_by(experiments.run("ownership", model=model, out=out, **how))["rows"]

    assert list(pinned.differences(rows(model), rows(on("cpu"))))[:10] == []
