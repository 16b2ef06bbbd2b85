import datetime
import io
import random
import subprocess
import sys
import tomllib

import pytest
import tomli_w

import bridgelens as bl
from bridgelens.experiments.config import protocol


def settings(*assignments):
    return protocol.plan("toy.toml", protocol.assignments(assignments)).protocol.settings


def test_the_sample_protocol_resolves_with_every_default(here):
    assert protocol.plan("toy.toml").protocol.hashed_settings() == {
        "study": "toy_study:Toy",
        "model": "tiny-model",
        "revision": None,
        "dtype": "float32",
        "n": 6,
        "seed": 3,
        "settings": {
            "openings": ["Hello", "Goodbye"],
            "gates": {"spread": 0.0, "episodes": 4},
            "gain": 1.0,
            "piloting": False,
        },
    }


@pytest.mark.parametrize("name", protocol.list_shipped())
def test_what_show_prints_of_a_shipped_protocol_is_the_same_protocol(name, here, command):
    (here / "saved.toml").write_text(command("show", name, "--n", 5), encoding="utf-8")
    assert protocol.plan("saved.toml").protocol == protocol.plan(name, n=5).protocol
    assert name in command("list").splitlines()


def test_extending_merges_tables_replaces_lists_and_looks_beside_the_file(here):
    (here / "sub").mkdir()
    (here / "sub/child.toml").write_text(
        'extends = "../toy.toml"\nn = 2\n[settings]\nopenings = ["Hi"]\ngates.episodes = 9'
    )
    child = protocol.plan("sub/child.toml").protocol
    assert (child.n, child.seed, child.description) == (2, 3, "")
    assert child.settings["openings"] == ["Hi"]
    assert child.settings["gates"] == {"spread": 0.0, "episodes": 9}


def test_a_revision_stays_with_its_model(here):
    (here / "pinned.toml").write_text('extends = "toy"\nrevision = "abc"')
    (here / "other.toml").write_text('extends = "pinned"\nmodel = "other"')
    assert protocol.read("pinned.toml", model="tiny-model")[0].revision == "abc"
    assert protocol.read("pinned.toml", model="other")[0].revision is None
    assert protocol.read("pinned.toml", model="other", revision="def")[0].revision == "def"
    assert protocol.read("other.toml")[0].revision is None


def test_set_takes_toml_values_bare_words_dotted_keys_and_list_entries(here):
    assert settings("gain=-2", "piloting = true")["gain"] == -2
    assert settings('openings=["a=b"]')["openings"] == ["a=b"]
    assert settings("openings.1=So long")["openings"] == ["Hello", "So long"]
    assert settings("settings.gates.episodes=7")["gates"] == {"spread": 0.0, "episodes": 7}


def test_setting_part_of_a_default_table_keeps_the_rest_of_it(here):
    (here / "toy.toml").write_text('study = "toy_study:Toy"\nmodel = "m"\nn = 1')
    assert settings("gates.spread=1")["gates"] == {"spread": 1.0, "episodes": 2}


def test_the_hash_follows_what_can_change_a_result_and_nothing_else(here):
    def hashed(*args, **options):
        return protocol.plan("toy.toml", *args, **options).protocol.hash()

    assert hashed() == hashed({"gain": 1}) == hashed(batch_size=1) == hashed(description="New")
    assert len({hashed(), hashed({"gain": 2}), hashed(seed=0), hashed(dtype="auto")}) == 4


def test_the_hash_covers_what_a_subclass_adds_to_a_setting():
    from toy_study import Gates, Toy

    class Stricter(Gates):
        margin: float

    studies = [Toy(gates=Stricter(margin=margin)) for margin in (1, 2)]
    assert len({protocol.plan(study, model="m", n=1).protocol.hash() for study in studies}) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sead = 1", "sead: there is no such key. Did you mean 'seed'?"),
        ("n = 0", "n: Input should be greater than or equal to 1, not 0"),
        ("n = true", "n: Input should be a valid integer"),
        ("n = 2_000_000", "less than or equal to 1000000"),
        (f"seed = 0x{'f' * 5000}", "over the limit of 64 bits"),
        ('dtype = "int4"', "'float32', 'bfloat16' or 'float16'"),
        ("format = 2", "Upgrade bridgelens"),
        ("n = four", "line 2"),
        ("n =\xa04", r"'n =\xa04'"),
        ("settings.gian = 2", "settings.gian: there is no such key. Did you mean 'gain'?"),
        ("settings.gain = nan", "settings.gain: Input should be a finite number"),
        (f"settings.gain = {'[' * 5000}{']' * 5000}", "nested over the limit"),
        (f"settings{'.a' * 40} = 1", "nested over the limit"),
        ('study = "ownershp"', "Did you mean 'ownership'?"),
        ('study = "no_such_module:Toy"', "Cannot import"),
        ('study = "toy_study:Gates"', "no subclass of bridgelens.designs.Study called Gates"),
        ('study = "toy_study:Study"', "Give it the methods estimates, report, stages"),
        ('study = "this:Study"', "cannot be a study"),
    ],
    ids=lambda text: text[:25],
)
def test_a_bad_protocol_gets_one_message_and_makes_nothing(text, message, here, command, snapshot):
    (here / "bad.toml").write_text(f'extends = "toy.toml"\n{text}', "utf-8")
    before = snapshot()
    assert message in command("run", "bad.toml", status=1)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["ownershp"], "Did you mean 'ownership'?"),
        (["toy.toml", "--set", "gain"], "is not KEY=VALUE"),
        (["toy.toml", "--set", "openings=[a, b]"], "is not TOML"),
        (["toy.toml", "--set", "openings.2=a"], "openings has no part '2'"),
        (["toy.toml", "--set", "a..b=1"], "is not a key"),
        (["toy.toml", "--set", "n=4"], "--n 8"),
        (["toy.toml", "--seed", "-1"], "seed: Input should be greater"),
        (["toy.toml", "--batch-size", "0"], "batch_size: Input should be greater"),
    ],
)
def test_a_bad_option_gets_one_message(args, message, here, command):
    assert message in command("run", *args, status=1)


def test_protocols_that_extend_each_other_are_refused(here, command):
    (here / "a.toml").write_text('extends = "b.toml"')
    (here / "b.toml").write_text('extends = "a.toml"')
    assert "extends itself" in command("show", "a.toml", status=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_protocol_saved_on_windows_is_the_same_protocol(encoding, here):
    (here / "win.toml").write_text((here / "toy.toml").read_text(), encoding, newline="\r\n")
    assert protocol.plan("win.toml").protocol == protocol.plan("toy.toml").protocol


def test_what_is_printed_to_a_file_is_utf_8_in_any_locale(here, monkeypatch, command):
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", file)
    command("show", "ownership", "--model", "模型")
    assert 'model = "模型"' in file.buffer.getvalue().decode()


def test_a_mangled_protocol_is_read_or_refused_but_never_crashes(here):
    rng, text, refused = random.Random(0), (here / "toy.toml").read_text(), 0
    for _ in range(300):
        at = rng.randrange(len(text))
        scrap = rng.choice(["", "[", "]", "=", '"', ".", "\n", "-", "0", "{}", "\\", ":"])
        (here / "mangled.toml").write_text(text[:at] + scrap + text[at + rng.randrange(4) :])
        try:
            tomllib.loads(protocol.plan("mangled.toml").protocol.toml())
        except bl.BridgelensError:
            refused += 1
    assert 100 < refused < 300


ODD = [0, -1, 10**18, 0.5, 1e308, float("nan"), True, "", "\0", "~\0", "x" * 5000, "a:b", "."]
ODD += [[], [[]], [{}], ["a", 1], {}, {"": {}}, datetime.date(2020, 1, 1)]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def test_an_odd_value_anywhere_in_a_protocol_is_read_or_refused_but_never_crashes(here):
    rng, refused = random.Random(0), 0
    texts = [protocol.plan(name).protocol.toml() for name in protocol.list_shipped()]
    for _ in range(300):
        data = {"extends": "ownership"} if rng.random() < 0.1 else tomllib.loads(rng.choice(texts))
        node, key = rng.choice(list(places(data)))
        node[key] = rng.choice(ODD)
        (here / "odd.toml").write_text(tomli_w.dumps(data))
        try:
            read = protocol.plan("odd.toml").protocol
        except bl.BridgelensError:
            refused += 1
        else:
            (here / "shown.toml").write_text(read.toml())
            assert protocol.plan("shown.toml").protocol.hash() == read.hash()
    assert 150 < refused < 300


def test_show_imports_no_code_and_run_imports_the_module_beside_the_protocol(here, command):
    (here / "sub").mkdir()
    (here / "sub/visitor.py").write_text("open('imported', 'w').close()")
    (here / "sub/p.toml").write_text('study = "visitor:Study"\nmodel = "m"\nn = 1')
    assert "Running this imports visitor:Study" in command("show", "sub/p.toml")
    assert not (here / "imported").exists()
    command("run", "sub/p.toml", status=1)
    assert (here / "imported").exists()


def test_the_quick_commands_import_nothing_slow():
    script = """
import contextlib, sys
from bridgelens.experiments.cli import main
for args in ["--help"], ["list"], ["show", "ownership"]:
    with contextlib.suppress(SystemExit):
        main(args)
print("slow:", {"torch", "transformers", "pandas", "scipy", "matplotlib"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'study = "ownership"' in done.stdout
    assert done.stdout.endswith("slow: set()\n")
