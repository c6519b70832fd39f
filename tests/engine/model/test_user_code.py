"""A user's own head and loss."""

import functools
import importlib
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tiny import numbers_of
from torch import nn

import endoshot
from endoshot import InputError
from endoshot.engine.cli import main
from endoshot.engine.model.criteria import asymmetric_loss, bce_loss
from endoshot.engine.model.heads import Widths
from endoshot.engine.model.user_code import find_head
from endoshot.engine.settings import Code
from endoshot.loaders.user_code import current_directory_on_path
from endoshot.loaders.user_code.source_digest import source_digest

pytestmark = pytest.mark.usefixtures("no_report")
VARIANT = "phrases-zscore"


@pytest.fixture
def features(tiny):
    return tiny.random_features(10)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        (tmp_path / "mine.py").write_text(text)
        sys.modules.pop("mine", None)

    yield write
    sys.modules.pop("mine", None)


def test_the_built_in_losses_follow_their_formulas():
    scores = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
    truth, p = (torch.arange(12).view(4, 3) % 5 < 2).to(torch.uint8), torch.sigmoid(10 * scores)
    torch.testing.assert_close(bce_loss(scores, truth, None), F.binary_cross_entropy(p, truth.double()))
    shifted = (p - 0.05).relu()
    want = -(truth * p.log() + (1 - truth) * shifted**4 * (1 - shifted).log()).mean()
    torch.testing.assert_close(asymmetric_loss(scores, truth, None), want)


@pytest.mark.parametrize("backbone", ["features", "densenet21"])
def test_the_docs_example_trains_predicts_and_resumes_until_it_is_edited(
    tiny, features, write_module, backbone, capsys
):
    page = (Path(__file__).parents[3] / "docs" / "pretrained.md").read_text()
    source = page.split("```python\n")[1].split("```")[0]
    write_module(source)
    stored = backbone == "features"
    words = tiny.words(
        "run",
        "--backbone",
        features if stored else backbone,
        "--head",
        "mine:Linear",
        "--loss",
        "mine:squared",
    )
    assert main(words) == 0
    inputs = features if stored else sorted((tiny.folder / "images").glob("test*"))
    scores = endoshot.open_run("run").scores(VARIANT, 1)
    np.testing.assert_allclose(endoshot.predict("run", inputs, replicate=1).mean[-21:], scores, atol=1e-5)

    assert main([*words, "--replicates", "3"]) == 0
    write_module(source.replace(".square()", ".abs()"))
    assert main(words) == 2
    assert "the source of --loss mine:squared has changed" in capsys.readouterr().err
    write_module(source.replace("self.text(vectors)", "self.text(vectors).relu()"))
    assert main(words) == 2
    with pytest.raises(InputError, match="its source is not that of"):
        endoshot.predict("run", inputs)
    write_module("raise RuntimeError")
    assert endoshot.export("run", "model.safetensors", replicate=0) == (VARIANT, 0)


def test_callables_run_on_every_lane_as_on_the_reference(tiny, features, tmp_path):
    class Normed(nn.Module):
        def __init__(self, features, vectors):
            super().__init__()
            self.image = nn.Sequential(nn.Linear(features, 6, bias=False), nn.BatchNorm1d(6))
            self.register_buffer("text", torch.randn(vectors, 6))
            self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
            self.second.weight = self.first.weight

        def forward(self, features, vectors):
            return self.first(self.image(features)), self.second(vectors @ self.text)

    changes = {"backbone": features, "head": Normed, "loss": nn.BCEWithLogitsLoss()}
    run = tiny.train(tmp_path / "run", concurrency=2, **changes)
    tiny.train(tmp_path / "serial", concurrency=1, **changes)
    assert numbers_of(tmp_path / "serial") == numbers_of(run.folder)
    stock, scores = tiny.train(tmp_path / "stock", backend="reference", **changes), run.scores(VARIANT, 1)
    np.testing.assert_allclose(scores, stock.scores(VARIANT, 1), atol=1e-3)
    assert np.abs(scores - run.scores(VARIANT, 0)).max() > 0.1
    np.testing.assert_allclose(
        endoshot.predict(run.folder, features, replicate=1, head=Normed).mean[-21:], scores, atol=1e-5
    )
    with pytest.raises(InputError, match="cannot be imported"):
        endoshot.predict(run.folder, features)


def test_a_backbone_that_trains_leaves_the_head_s_buffers_and_frozen_weights_alone(tiny, tmp_path):
    class Kept(nn.Module):
        def __init__(self, features, vectors):
            super().__init__()
            self.image = nn.Sequential(nn.Linear(features, 6, bias=False), nn.BatchNorm1d(6))
            self.text = nn.Linear(vectors, 6).requires_grad_(False)

        def forward(self, features, vectors):
            return self.image(features), self.text(vectors)

    asked = {"head": Kept, "replicates": 1, "epochs": 1, "lr": 1e-6}
    runs = [tiny.train(tmp_path / name, backend=name, **asked) for name in ("fused", "reference")]
    fused, stock = (load_file(run.replicate(VARIANT, 0).weights) for run in runs)
    assert torch.equal(fused["head.text.weight"], stock["head.text.weight"])
    for name in ("running_mean", "running_var"):
        np.testing.assert_allclose(fused[f"head.image.1.{name}"], stock[f"head.image.1.{name}"], atol=1e-3)
    np.testing.assert_allclose(*(run.scores(VARIANT, 0) for run in runs), atol=1e-2)


class Faulty(nn.Module):
    def __init__(self, features, vectors, forward):
        super().__init__()
        self.image, self.faulty = nn.Linear(features, vectors), forward

    def forward(self, features, vectors):
        return self.faulty(self.image(features), vectors)


def drawn_head(draw, features, vectors):
    head = Faulty(features, vectors, lambda x, t: (x, t))
    head.image.bias.data = torch.tensor([draw() for _ in range(vectors)])
    return head


def rarely(draw):
    return lambda first, second: (first * (draw() > 1e-9), second)


class Tempered(nn.PReLU):
    def forward(self, scores, truth):
        return (self.weight * scores - truth).square().mean()


class Counting:
    positives = 1

    def __call__(self, scores, truth):
        self.positives += truth.sum(0)
        return ((scores - truth).square() / self.positives).mean()


class Stateful(nn.Module):
    def __init__(self, features, vectors, step):
        super().__init__()
        self.image, self.step, self.steps = nn.Linear(features, vectors), step, 0
        self.norm, self.gain = nn.BatchNorm1d(features, momentum=None), nn.Parameter(torch.ones(features))
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, features, vectors):
        return self.image(getattr(self, self.step)(features, vectors) - self.mean), vectors

    def in_place(self, features, vectors):
        if self.training:
            self.mean.lerp_(features.mean(0), 0.1)
        vectors += 0.1
        return features.relu_()

    def assigned(self, features, vectors):
        self.mean = self.mean.lerp(features.mean(0), 0.1 * self.training)
        return features

    def new_data(self, features, vectors):
        self.image.weight.data = F.normalize(self.image.weight.data)
        return features

    def counted(self, features, vectors):
        self.count += self.training
        return features * (self.count > 100)

    def warmed_up(self, features, vectors):
        self.steps += self.training
        return features * (self.steps > 100)

    def cumulative(self, features, vectors):
        return self.norm(features)

    def noisy(self, features, vectors):
        return features + self.training * np.random.default_rng().random()

    def centred(self, features, vectors):
        return features - features.mean(0)

    def detached(self, features, vectors):
        return features * self.gain.detach()


class Experts(nn.Module):
    def __init__(self, features, vectors):
        super().__init__()
        self.gate = nn.Sequential(nn.BatchNorm1d(features), nn.Linear(features, 32))
        self.experts = nn.ModuleList(nn.Linear(features, vectors) for _ in range(32))

    def forward(self, features, vectors):
        weights, chosen = self.gate(features).softmax(1).max(1)
        mapped = [self.experts[one](frame) for one, frame in zip(chosen, features, strict=True)]
        return weights[:, None] * torch.stack(mapped) + 1, vectors


def test_a_head_may_have_parts_that_only_some_frames_reach():
    assert find_head(Code.of(Experts)).check(Widths(10, 24), 4, 7) is None


@pytest.mark.parametrize(
    "draw", [lambda: np.random.random(), lambda: random.random()], ids=["numpy", "random"]
)
def test_the_seed_decides_first_weights_from_any_global_generator(tiny, features, tmp_path, draw):
    def scores(out, callers_seed):
        np.random.seed(callers_seed), random.seed(callers_seed)
        expected = draw()
        np.random.seed(callers_seed), random.seed(callers_seed)
        run = tiny.train(tmp_path / out, backbone=features, head=head)
        assert draw() == expected
        return [run.scores(VARIANT, replicate) for replicate in (0, 1)]

    head = functools.partial(drawn_head, draw)
    np.testing.assert_array_equal(scores("one", 1), scores("other", 2))
    biases = [find_head(Code.of(head)).module(Widths(10, 24), seed).image.bias for seed in (1, 2**62 + 2)]
    assert not torch.equal(*biases)


def test_a_head_may_change_its_buffers_and_its_inputs_in_place(tiny, features, tmp_path):
    head = functools.partial(Stateful, step="in_place")
    run = tiny.train(tmp_path / "run", backbone=features, head=head, concurrency=1)
    predicted = endoshot.predict(run.folder, features, replicate=1, head=head)
    np.testing.assert_allclose(predicted.mean[-21:], run.scores(VARIANT, 1), atol=1e-5)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_head_may_write_to_one_buffer_while_autograd_holds_another(tiny, tmp_path, backend):
    def head(features, vectors):
        own = Faulty(features, vectors, lambda x, t: (x, t))
        own.image = nn.Sequential(
            nn.BatchNorm1d(features), nn.utils.parametrizations.spectral_norm(own.image)
        )
        return own

    run = tiny.train(tmp_path / "run", head=head, backend=backend, replicates=1, epochs=1)
    assert np.isfinite(run.scores(VARIANT, 0)).all()


class Convolved(nn.Module):
    def __init__(self, features, vectors):
        super().__init__()
        self.up, self.conv = nn.Linear(features, 32), nn.Conv2d(2, vectors // 4, 3)

    def forward(self, features, vectors):
        return self.conv(self.up(features).view(-1, 2, 4, 4)).view(len(features), -1), vectors


class Masked(Faulty):
    def __init__(self, features, vectors):
        super().__init__(features, vectors, lambda x, t: (x, t))
        self.register_buffer("mask", torch.tensor(-torch.inf))


class ByRow(Convolved):
    def __init__(self, features, vectors):
        super().__init__(features, vectors)
        self.offsets = nn.Parameter(torch.zeros(7, 32))

    def forward(self, features, vectors):
        return self.up(features), F.pad(vectors, (0, 8)) + self.offsets


MIXERS = {
    "centred": lambda t: t - t.mean(0),
    "whitened": lambda t: torch.linalg.solve(t.T @ t + 1e-3 * torch.eye(t.shape[1]), t.T).T,
    "neighbours": lambda t: (F.cosine_similarity(t[:, None], t, dim=-1) > 0.9).float() @ t,
}


@pytest.mark.parametrize("mix", MIXERS)
def test_a_head_that_mixes_the_classes_is_refused_only_if_text_is_withheld(tiny, features, tmp_path, mix):
    head = functools.partial(Faulty, forward=lambda x, t: (x, MIXERS[mix](t)))
    with pytest.raises(InputError, match="s2 text would still reach validation"):
        tiny.train(tmp_path / "run", backbone=features, head=head, no_s2_text=True)
    assert tiny.train(tmp_path / "run", backbone=features, head=head).finished(VARIANT) == [0, 1]


def test_a_buffer_may_be_infinite_until_the_first_step(tiny, features, tmp_path):
    class Shifted(Faulty):
        def __init__(self, features, vectors):
            super().__init__(features, vectors, lambda x, t: (x, t))
            self.register_buffer("least", torch.tensor(torch.inf))

        def forward(self, features, vectors):
            if self.training:
                self.least.copy_(self.least.minimum(features.detach().min()))
            return super().forward(features - self.least, vectors)

    run = tiny.train(tmp_path / "run", backbone=features, head=Shifted, replicates=1)
    assert np.isfinite(run.scores(VARIANT, 0)).all()


def test_a_batch_norm_that_a_head_keeps_in_evaluation_mode_never_moves(tiny, features, tmp_path):
    class Frozen(Faulty):
        def __init__(self, features, vectors):
            super().__init__(features, vectors, lambda x, t: (x, t))
            self.image = nn.Sequential(self.image, nn.BatchNorm1d(vectors))

        def train(self, mode=True):
            super().train(mode)
            self.image[1].eval()

    run = tiny.train(tmp_path / "run", backbone=features, head=Frozen, replicates=1)
    assert not load_file(run.replicate(VARIANT, 0).weights)["head.image.1.running_mean"].any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head": ByRow}, "knows a class by its row"),
        ({"head": Convolved}, r"fails in a dry run.*Use \.reshape"),
        ({"head": Masked}, "head.mask is not finite"),
        *(
            ({"head": functools.partial(Stateful, step=step)}, "keeps state that a run would lose")
            for step in ("assigned", "new_data", "counted", "warmed_up", "cumulative", "noisy")
        ),
        ({"head": functools.partial(Stateful, step="centred")}, "depend on that frame alone"),
        ({"head": functools.partial(Stateful, step="detached")}, "head.gain gets no gradient"),
        ({"loss": Tempered().forward}, "its parameters would not be trained"),
        ({"loss": Counting()}, "keeps state, which all replicates would share"),
        ({"head": functools.partial(Faulty, forward=lambda x, t: (F.dropout(x), t))}, "draws random numbers"),
        (
            {"head": functools.partial(Faulty, forward=rarely(lambda: random.random()))},
            "draws random numbers",
        ),
        (
            {"head": functools.partial(Faulty, forward=rarely(lambda: np.random.rand()))},
            "draws random numbers",
        ),
        ({"loss": lambda scores, truth: scores.sum() * (random.random() > 1e-9)}, "draws random numbers"),
        ({"head": functools.partial(drawn_head, lambda: np.random.default_rng().random())}, "first weights"),
        ({"head": functools.partial(Faulty, forward=lambda x, t: x @ t.T)}, "must return the mapped frames"),
        ({"head": lambda features, vectors: nn.Identity()}, "an nn.Module that learns"),
        ({"head": lambda features, vectors: nn.SyncBatchNorm(features)}, "use BatchNorm1d"),
        ({"head": Faulty}, "fails in a dry run .TypeError"),
        ({"head": Faulty, "optimizer": "split"}, "--optimizer split needs"),
        ({"head": "no_such_module:Head"}, "cannot be imported"),
        ({"loss": "math:pi"}, "not a function or a class"),
        ({"loss": lambda scores, truth: scores - truth}, "one number that has a gradient"),
    ],
)
def test_code_that_cannot_work_is_refused_before_training(tiny, features, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        tiny.train(tmp_path / "run", backbone=features, **changes)
    assert not (tmp_path / "run").exists()


EDITED = {
    "a constant": "SCALE = 2\ndef scale():\n    return SCALE\ndef head(f, v):\n    return scale()\n",
    "a namespace": "import types\nown = types.SimpleNamespace(width=2)\ndef head(f, v):\n    return own.width\n",
    "a property": "class head:\n    @property\n    def width(self):\n        return 2\n",
    "a static method": "class head:\n    @staticmethod\n    def width():\n        return 2\n",
    "a base class": "class Base:\n    width = 2\nclass head(Base):\n    pass\n",
    "a decorated function": "import torch\n@torch.enable_grad()\ndef head(f, v):\n    return 2\n",
}


@pytest.mark.parametrize("source", EDITED.values(), ids=EDITED)
def test_an_edit_is_noticed_in_a_file_and_at_a_prompt(write_module, source):
    def in_a_file(text):
        write_module(text)
        return find_head("mine:head").digest

    def at_a_prompt(text):
        exec(text, names := {"__name__": "notebook"})
        return source_digest(names["head"])

    for digest in (in_a_file, at_a_prompt):
        assert digest(source) == digest(source) != digest(source.replace("2", "33"))
    assert at_a_prompt(source) == at_a_prompt(f"width = 1\n{source}")


@pytest.mark.parametrize(
    "held",
    [
        "{'a': [lambda x: x * 2]}",
        "{'a': torch.nn.HuberLoss(delta=2)}",
        "torch.nn.Sequential(torch.nn.HuberLoss(delta=2))",
        "pandas.Series([1, 2])",
        "pandas.Series([1, 1], index=[1, 2])",
        "[lambda: 2]; held.append(held)",
    ],
)
def test_a_notebook_s_edit_is_noticed_within_what_its_code_uses(held):
    def digest(text):
        exec(
            f"import pandas, torch\nheld = {text}\ndef loss(): return held", names := {"__name__": "notebook"}
        )
        return source_digest(names["loss"])

    assert digest(held) == digest(held) != digest(held.replace("2", "33"))


def test_an_installed_package_counts_only_if_it_defines_the_code_itself(tmp_path, monkeypatch):
    def digests(release):
        (folder := tmp_path / release / "site-packages").mkdir(parents=True)
        (folder / "tables.py").write_text(f"class Table: pass\nRELEASE = {release}\n")
        monkeypatch.syspath_prepend(folder)
        exec(
            "import tables\nheld = tables.Table()\ndef loss(): return held", names := {"__name__": "notebook"}
        )
        try:
            return source_digest(names["loss"]), source_digest(names["held"])
        finally:
            del sys.modules["tables"]

    assert [old == new for old, new in zip(digests("1"), digests("2"), strict=True)] == [True, False]


def test_a_file_that_was_edited_since_its_import_is_refused_until_it_is_reloaded(write_module):
    write_module("def head(): return 2\n")
    first = find_head("mine:head").digest
    Path("mine.py").write_text("def head(): return 33\n")
    with pytest.raises(InputError, match=r"mine\.py has changed since Python imported it"):
        find_head("mine:head")
    with current_directory_on_path():
        importlib.reload(sys.modules["mine"])
    assert find_head("mine:head").digest != first


def test_the_files_that_a_head_imports_count_and_their_place_does_not(tmp_path, monkeypatch):
    files = {
        "entry.py": "from own.heads import Head, Other\n",
        "own/__init__.py": "",
        "own/heads.py": "import json, scipy\nfrom .sizes import WIDTH\nclass Other: pass\n"
        "class Head:\n    def forward(self):\n        import late\n",
        "own/sizes.py": "from constants import WIDTH\n",
        "constants.py": "WIDTH = 2\n",
        "late.py": "",
        "unused.py": "",
    }

    def digest(folder, edited=None, name="entry:Head"):
        (tmp_path / folder / "own").mkdir(parents=True)
        for file, text in files.items():
            (tmp_path / folder / file).write_text(text + ("more = 1\n" if file == edited else ""))
        monkeypatch.syspath_prepend(tmp_path / folder)
        try:
            return find_head(name).digest
        finally:
            for module in ("entry", "own", "own.heads", "own.sizes", "constants"):
                del sys.modules[module]

    first = digest("first")
    assert [file for i, file in enumerate(files) if digest(str(i), file) == first] == ["unused.py"]
    assert digest("other", name="entry:Other") != first


@pytest.mark.slow
def test_another_process_finds_the_same_digest_at_its_prompt():
    script = (
        "import functools, torch\nfrom endoshot.loaders.user_code.source_digest import source_digest\n"
        "class Head(torch.nn.Module):\n    def __init__(self, kinds, inner):\n        super().__init__()\n"
        "made = functools.partial(Head, kinds={'a', 'b', 'c'}, inner=torch.nn.GELU())\n"
    )
    exec(script, names := {"__name__": "notebook"})
    printing = [sys.executable, "-c", f"{script}print(source_digest(made))"]
    printed = subprocess.check_output(printing, text=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert printed.strip() == source_digest(names["made"])


def test_a_run_with_the_digest_of_an_earlier_release_goes_on_and_is_then_guarded(
    tiny, features, write_module, capsys
):
    source = (Path(__file__).parents[3] / "docs" / "pretrained.md").read_text().split("```python\n")[1]
    write_module(source := source.split("```")[0])
    words = tiny.words("run", "--backbone", features, "--head", "mine:Linear", "--replicates", 1)
    assert main(words) == 0
    run = endoshot.open_run("run")
    run.record.variants[VARIANT].sources["head"] = "0123456789abcdef"
    run.save()
    np.testing.assert_allclose(
        endoshot.predict("run", features).mean[-21:], run.scores(VARIANT, 0), atol=1e-5
    )
    write_module(source.replace("64", "128"))
    with pytest.raises(InputError, match="does not fit the run's weights"):
        endoshot.predict("run", features)
    write_module(source)
    assert main([*words, "--replicates", "2"]) == 0
    write_module(source.replace("self.text(vectors)", "-self.text(vectors)"))
    assert main(words) == 2
    assert "the source of --head mine:Linear has changed" in capsys.readouterr().err


def test_the_arguments_that_a_callable_was_made_with_count():
    def sized(width):
        class Head(nn.Module):
            def forward(self):
                return width

        return Head

    def scaled(factor):
        return lambda scores, truth: factor * scores

    different = [
        scaled(1),
        scaled(2),
        lambda s, t: s + 1,
        lambda s, t: s + 2,
        nn.MSELoss(),
        nn.MSELoss(reduction="sum"),
    ]
    different += [functools.partial(F.huber_loss, delta=delta) for delta in (1.0, 2.0)]
    different += [nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight)) for weight in (1.0, 2.0)]
    different += [sized(1), sized(2), nn.MSELoss().forward, nn.MSELoss(reduction="sum").forward]
    different += [functools.partial(Faulty, forward=one) for one in (torch.relu, torch.tanh, F.gelu, F.silu)]
    different += [functools.partial(Faulty, forward=SimpleNamespace(width=width)) for width in (1, 2)]
    assert len(set(map(source_digest, different))) == len(different)
    assert source_digest(scaled(1)) == source_digest(scaled(1))


class Fixed:
    def __init__(self, value):
        self.value = value

    def __get__(self, instance, owner):
        return self.value


@pytest.mark.parametrize(
    "member",
    [lambda n: functools.cached_property(lambda self: n), lambda n: functools.partialmethod(max, n), Fixed],
    ids=["cached_property", "partialmethod", "descriptor"],
)
def test_a_member_without_a_name_counts(member):
    def make(number):
        class Head(nn.Module):
            width = member(number)

        return Head

    assert source_digest(make(1)) == source_digest(make(1)) != source_digest(make(2))


def test_a_factory_may_leave_a_variable_of_its_loss_unset():
    def make(weighted, weight=2):
        if weighted:
            factor = weight
        return lambda scores, truth: scores.sum() * (factor if weighted else 1)

    assert len({source_digest(make(False)), source_digest(make(True)), source_digest(make(True, 3))}) == 3
