"""Training a graph's tensors, on targets whose answer is known."""

import copy
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from oracle import close

import bridgelens as bl

SITE, TRUE = "blocks.2.hook_resid_post", torch.linspace(-0.5, 0.5, 32)
BATCHES = [[[5 + n, 6, 7], [20 + n, 9]] for n in range(4)]


def logits(model, graph, rows):
    ctx = bl.Context(model, graph, grad=True)
    ctx.feed({"B": rows[::-1], "A": rows})
    return ctx.logits("A")


def imitate(model, graph, true, calls=None, **options):
    def loss(graph, rows):
        if calls is not None and torch.is_grad_enabled() and not calls.pop():
            raise KeyboardInterrupt
        return (logits(model, graph, rows) - logits(model, bl.Graph(true), rows).detach()) ** 2

    options = {"held_out": BATCHES[3:], "progress": False, "rate": 0.1} | options
    return bl.train(model, graph, loss, BATCHES[:3], **options)


def steering(model, **options):
    vector = torch.zeros(32, requires_grad=True)
    graph = bl.Graph(bl.Steer("A", SITE, vector))
    return vector, imitate(model, graph, bl.Steer("A", SITE, TRUE), **options)


@pytest.mark.filterwarnings("error:The held-out loss never fell")
def test_a_planted_vector_is_recovered_and_the_model_is_untouched(llama, tmp_path):
    before = llama[1].fingerprint
    vector, trained = steering(llama[1], steps=120, check_every=40, path=tmp_path / "file")
    close(vector.detach(), TRUE, atol=0.05)
    assert trained.losses["step"].tolist() == [0, 40, 80, 120]
    assert llama[1].fingerprint == before and all(x.grad is None for x in llama[0].parameters())
    with torch.no_grad():
        vector.zero_()
    for graph in (trained.graph, bl.Graph.load(tmp_path / "file")):
        close(graph.edges[0].vector, TRUE, atol=0.05)
        bl.Context(llama[1], graph)
        with pytest.raises(bl.BridgelensError, match="fitted to the weights of"):
            bl.Context(bl.load(tiny.hf("llama", seed=1)), bl.Graph() + graph)


def test_a_link_weight_is_trained_through_its_logarithm(llama):
    log = torch.zeros((), requires_grad=True)

    def graph():
        return bl.Graph(bl.Splice("B", "A", weight=log.exp()))

    trained = imitate(llama[1], graph, bl.Splice("B", "A", weight=3), steps=30, check_every=1)
    assert float(trained.graph.edges[0].weight) == pytest.approx(3, rel=0.05)
    with pytest.raises(bl.BridgelensError, match="Give a function"):
        imitate(llama[1], graph(), None)


def test_the_best_held_out_point_is_kept_and_not_the_last(llama):
    vector = torch.zeros(32, requires_grad=True)

    def loss(graph, sign):
        return sign * logits(llama[1], graph, BATCHES[0])[:, 9]

    graph = bl.Graph(bl.Steer("A", SITE, vector))
    with pytest.warns(UserWarning, match="never fell"):
        trained = bl.train(llama[1], graph, loss, [1], held_out=[-1], steps=4, check_every=2)
    assert (
        trained.losses["held_out"].is_monotonic_increasing and trained.losses["held_out"].is_unique
    )
    assert not vector.any() and not trained.graph.edges[0].vector.any()


@pytest.mark.parametrize(("clip", "norm"), [(None, 1000), (0.5, 0.5)])
def test_the_gradient_is_cut_to_its_largest_norm(llama, clip, norm):
    vector = torch.zeros(32, requires_grad=True)
    graph, how = bl.Graph(bl.Steer("A", SITE, vector)), {"steps": 1, "progress": False}
    bl.train(llama[1], graph, lambda *_: 1000 * vector[0], [0], held_out=[0], clip=clip, **how)
    assert float(vector.grad.norm()) == pytest.approx(norm)


def test_an_interrupted_training_resumes_to_the_same_numbers(llama, tmp_path):
    options = {"steps": 9, "check_every": 3, "path": tmp_path / "file"}
    expected, whole = steering(llama[1], **options | {"path": None})
    with pytest.raises(KeyboardInterrupt):
        steering(llama[1], calls=[False, *[True] * 7], **options)
    found, resumed = steering(llama[1], calls=[True] * 3, **options)
    assert torch.equal(found, expected) and resumed.losses.equals(whole.losses)

    content = options["path"].read_bytes()
    for model, changed, message in [
        (llama[1], {"rate": 0.2, "seed": 1}, r"its seed \(0 there, 1 here\) and rate"),
        (llama[1], {"held_out": [[[100, 200, 300]]]}, "its held-out batches"),
        (bl.load(tiny.hf("llama", seed=1)), {}, "its models"),
    ]:
        with pytest.raises(bl.BridgelensError, match=message):
            steering(model, **options | changed)
    assert options["path"].read_bytes() == content


def test_a_module_of_the_users_is_trained_and_restored(llama, tmp_path):
    def train(**options):
        module = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(32, 32))
        graph = bl.Graph(bl.Inject("B", "A", read=SITE, write=SITE, transform=module))
        true = bl.Steer("A", SITE, TRUE)
        options |= {"steps": 20, "rate": 0.01, "path": tmp_path / "file"}
        return module, imitate(llama[1], graph, true, **options)

    (first, trained), (again, _) = train(), train(allow_other_start=True)
    assert trained.losses["training"].iloc[-1] < 0.6 * trained.losses["training"].iloc[1]
    assert torch.equal(first[1].weight, again[1].weight) and not again.training
    with pytest.raises(bl.BridgelensError, match=r"same call of bl\.train"):
        bl.Graph.load(tmp_path / "file")


def test_a_training_that_cannot_work_is_refused(llama, tmp_path):
    model, graph = llama[1], bl.Graph(bl.Steer("A", SITE, torch.ones(32, requires_grad=True)))
    (tmp_path / "notes").write_text("mine")
    for given, loss, options, message in [
        (bl.Graph(bl.Steer("A", SITE, TRUE)), None, {}, "Nothing in the graph"),
        (graph, lambda *_: torch.ones(1), {}, "grad=True"),
        (graph, lambda *_: torch.tensor([1, torch.nan]), {}, "finite"),
        (bl.Graph(bl.Steer("A", SITE, TRUE.bfloat16().requires_grad_())), None, {}, "float32"),
        (torch.nn.Linear(2, 2), None, {}, "on an edge"),
        (graph, None, {"held_out": []}, "held_out must"),
        (graph, None, {"path": tmp_path / "notes"}, "Give another path"),
    ]:
        with pytest.raises(bl.BridgelensError, match=message):
            bl.train(model, given, loss, [0], **{"held_out": [0], "progress": False} | options)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_log_file_is_told_of_the_steps_as_they_pass(llama, monkeypatch, capsys):
    monkeypatch.setattr("bridgelens.utils.progress.SECONDS_BETWEEN_LOG_LINES", -1)
    for shown in (True, False):
        steering(llama[1], steps=3, progress=shown)
        assert ("Training: 2/3, 0:" in capsys.readouterr().err) == shown


def test_the_models_own_weights_are_never_trained():
    model = bl.load(stock := tiny.hf())
    before, bridge = copy.deepcopy(stock.state_dict()), model.bridge()
    gain = torch.zeros((), requires_grad=True)
    mapping = torch.nn.Sequential(stock.model.norm, torch.nn.Linear(32, 32))

    def graph():
        return bl.Graph(
            bl.Steer("A", SITE, stock.lm_head.weight[9], gain=gain),
            bl.Steer("A", SITE, bridge.W_U[:, 8] * gain),
            bl.Steer("A", SITE, stock.model.norm.weight, gain=gain),
            bl.Inject("B", "A", read=SITE, write=SITE, gain=gain, transform=mapping),
        )

    fixed = bl.Graph(*graph().edges[::2])  # Its constants need no function to make them again.
    for given in (graph, fixed):
        imitate(model, given, bl.Steer("A", SITE, TRUE), steps=3, check_every=1, rate=1e-3)
    assert gain != 0 and all(x.grad is None for x in stock.parameters())
    assert all(torch.equal(x, before[name]) for name, x in stock.state_dict().items())
    alias = stock.lm_head.weight[9].detach().requires_grad_()
    with pytest.raises(bl.BridgelensError, match="shares its memory"):
        imitate(model, bl.Graph(bl.Steer("A", SITE, alias)), None)


def test_another_jobs_file_is_refused_with_what_differs(llama, tmp_path):
    def context(ids):
        ctx = bl.Context(llama[1])
        ctx.feed({"A": ids})
        return ctx

    def train(site=SITE, gain=1.0, rest=(6, 7), penalty=0.0, start=0.0, **where):
        vector = torch.full([32], start, requires_grad=True)

        def loss(graph, batch):
            found = batch.fork(graph, grad=True).score("A", [3], [[9]])
            return penalty * vector.norm() - found

        graph = bl.Graph(bl.Steer("A", site, vector, gain=gain, **where))
        how = {"steps": 3, "rate": 1e-3, "path": tmp_path / "file", "progress": False}
        batches = [context([token]) for token in (5, *rest)]
        return bl.train(llama[1], graph, loss, batches, held_out=[context([8])], **how)

    assert train().graph == train().graph
    for change, message in [
        ({"site": "blocks.1.hook_resid_post"}, r"site of edge 0 \('blocks.2.* there, 'blocks.1"),
        ({"gain": 2.0}, "gain of edge 0"),
        ({"positions": -1}, "positions of edge 0"),
        ({"rest": (16, 17)}, "its training batches"),
        ({"penalty": 1.0}, "the loss function"),
        ({"start": 1.0}, "starting values.* allow_other_start"),
    ]:
        with pytest.raises(bl.BridgelensError, match=message):
            train(**change)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_training_file_resumes_to_the_same_numbers(llama, tmp_path, version):
    """Each was interrupted after its first check. Commit a2eb8d0 wrote the one of format 1."""
    sample = Path(__file__).with_name(f"training_format_{version}.safetensors")
    options = {"steps": 6, "check_every": 3, "path": shutil.copy(sample, tmp_path)}
    other = bl.Steer("A", "blocks.1.hook_resid_post", torch.zeros(32, requires_grad=True))
    with pytest.raises(bl.BridgelensError, match="site of edge 0"):
        imitate(llama[1], bl.Graph(other), other, **options)
    resumed = steering(llama[1], calls=[True] * 3, **options)[0]
    close(resumed, steering(llama[1], **options | {"path": None})[0])


def test_an_interrupted_training_resumes_with_the_tensors_that_it_left(llama, tmp_path):
    def train(vector, **options):
        graph, true = bl.Graph(bl.Steer("A", SITE, vector)), bl.Steer("A", SITE, TRUE)
        return imitate(llama[1], graph, true, steps=9, check_every=3, **options)

    vector, whole = (torch.zeros(32, requires_grad=True) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        train(vector, calls=[False, *[True] * 5], path=tmp_path / "file")
    assert train(vector, path=tmp_path / "file").graph == train(whole).graph
