"""What `write` gives: a task from a module, a standalone file, and a module to use in the original's place."""

import copy
import functools
import io
import random
import warnings

import numpy as np
import programs
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernelloop import Task, UserError, Verdict
from kernelloop.compiler import Compiler
from kernelloop.core.errors import JudgeOutage
from kernelloop.graph.canonical import as_shown
from kernelloop.graph.fragments import computes
from kernelloop.inference import Budget, Unsolved, Written, fragmenting, write
from kernelloop.inference.calls import CallArguments, as_module
from kernelloop.inference.capture import capture
from kernelloop.inference.standalone.file import coverage_of, one_answer, standalone_file
from kernelloop.inference.standalone.purity import only_reads_weights
from kernelloop.inference.standalone.runtime import load_source, overlapping, settings_in
from kernelloop.inference.twin import FallbackWarning
from kernelloop.policy import Completion, format_reply
from kernelloop.sandbox.types import Admission
from kernelloop.search import tune

pytestmark = pytest.mark.filterwarnings("error::kernelloop.inference.twin.FallbackWarning")
CORRECT = Verdict(status="correct", engine="interpret")
NORM = """\
import torch

class Model(torch.nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.full((width,), 0.25)), eps

    def forward(self, x, power=2):
        return {"scaled": x * self.weight, "normed": x * torch.rsqrt(x.pow(power).mean(-1, keepdim=True) + self.eps)}

def get_inputs():
    return [torch.randn(4, 16), 2]

def get_init_inputs():
    return [16]
"""
PREPARING = """\
import torch

CALLS = []

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super(ModelNew, self).__init__()
        self.gain, self.ready = torch.nn.Parameter(torch.empty(width)), False

    def forward(self, x, power):
        CALLS.append(None)
        if not self.ready:
            self.gain.data, self.ready = self.gain.data.mul_(2), True
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), x * self.gain / 2
"""


def drawn(function, *examples):
    return load_source(capture(as_module(function), CallArguments.of(examples)).task.source).get_inputs()


def test_inputs_are_drawn_like_the_examples():
    labels = torch.tensor([3, -100, 44, -100, 7, 1] * 20)
    _, again = drawn(F.cross_entropy, torch.randn(120, 50), labels)
    assert (again == -100).any() and ((again == -100) | (again >= 0) & (again < 50)).all()
    for fill in -torch.inf, torch.finfo(torch.bfloat16).min:
        mask = torch.full((8, 8), fill, dtype=torch.bfloat16).triu(1).expand(2, 8, 8)
        x, again = drawn(lambda x, mask: (x + mask).softmax(-1), torch.randn(8, 8, 2).permute(2, 0, 1) * 50, mask)
        assert set(again.unique().tolist()) == {0, fill} and (again == 0).any(-1).all()
        assert (again.stride(), x.stride()) == (mask.stride(), (1, 16, 2)) and 25 < x.std() < 100


def test_no_place_of_a_mask_or_of_positions_is_the_same_in_every_draw():
    torch.manual_seed(0)
    examples = torch.randn(64, 8), torch.rand(64, 8) < 0.5, torch.arange(8)
    _, mask, positions = drawn(lambda x, mask, positions: x * mask + positions, *examples)
    assert all(each.any(axis).all() for each in (mask, ~mask) for axis in (0, 1))
    assert sorted(positions.tolist()) == list(range(8)) != positions.tolist()


def test_a_loss_keeps_its_default_reduction():
    assert len(drawn(nn.BCEWithLogitsLoss(), torch.randn(4, 8), torch.rand(4, 8))) == 2


def test_a_function_has_the_weights_of_the_modules_that_it_names_and_no_others():
    layer, gain, call = nn.Linear(8, 8), nn.Parameter(torch.randn(8)), CallArguments.of([torch.randn(4, 8)])
    for function in (lambda x: layer(x).relu()), layer.forward:
        assert len(capture(as_module(function), call).weights) == 2 and layer.training
    with pytest.raises(UserError, match=r"a parameter of float32\[8\] that is not its own"):
        capture(as_module(lambda x: x * gain), call)


def test_capture_undoes_what_a_modules_own_eval_does():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    weight = (module := Merging(8, 8)).weight.clone()
    capture(nn.Sequential(module), CallArguments.of([torch.randn(4, 8)]))
    assert_close(module.weight, weight)
    assert module.training


def test_settings_tell_functions_apart_and_may_lead_back_to_the_module():
    module, found = nn.Identity(), set()
    module.owner = [module]
    values = [lambda x: x * 2, lambda x: x * 3, lambda x: x + 3, {1}, {2}, slice(1), slice(2)]
    values += map(lambda gain: lambda x: x * gain, (2, 3))
    values += [functools.partial(F.gelu, approximate=kind) for kind in ("none", "tanh")]
    for module.setting in values:
        found |= {settings_in(module), settings_in(copy.deepcopy(module))}
    assert len(found) == len(values)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8))
        self.register_buffer("table", torch.rand(8), persistent=False)
        self.scale = nn.Parameter(torch.full((8,), 2.0**-20))
        nn.init.zeros_(self.layers[0].bias)

    def forward(self, x, unused=None, *, pair=None, gain=1.0):
        return {"z": self.layers(x) * self.table * gain, "a": (None, x * pair[0] + pair[1] * self.scale)}


def written_for(module, args, kwargs, judge):
    """With the task's own model for its kernels."""
    captured = capture(module, CallArguments.of(args, kwargs))
    kernels = one_answer(f"{captured.task.source}\nModelNew = Model", copies=False)
    source = standalone_file("", kernels, coverage_of(captured.task, judge, captured.state))
    return Written(captured.task, source, CORRECT, False, captured=captured)


def test_a_loaded_module_takes_the_originals_place(cpu_as_gpu, judge):
    module, x, kwargs = Keywords().eval(), torch.randn(4, 8), {"pair": (torch.randn(8), torch.randn(8)), "gain": 3.0}
    written = written_for(module, [x], kwargs, judge)
    fast = written.load(other := Keywords().eval())
    torch.save(fast, saved := io.BytesIO())
    with torch.no_grad():
        for twin in fast, copy.deepcopy(fast), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
            assert_close(twin(x=x, **kwargs), other(x, **kwargs))
            assert list(twin.state_dict()) == list(module.state_dict())
        other.layers[0].weight.data.mul_(2)
        assert_close(fast(x, None, **kwargs), other(x, **kwargs))
        with pytest.warns(FallbackWarning, match="its mode"):
            assert fast.train()(x, **kwargs)["z"].mean().abs() < 1e-3

    alone = load_source(written.source).ModelNew()
    assert not alone.training and not alone.state_dict()["layers.0.bias"].any()
    assert torch.equal(alone.table, module.table) and torch.equal(alone.scale, module.scale)
    assert (load_source(written.task.source).Model().scale == 1).all()
    assert list(alone.state_dict()) == list(module.state_dict())
    alone.load_state_dict(other.state_dict())
    assert torch.equal(alone.state_dict()["layers.0.weight"], other.layers[0].weight)


@torch.no_grad()
def test_a_copy_of_a_loaded_module_still_takes_an_expanded_input(cpu_as_gpu, judge):
    module, x = nn.Softmax(-1), torch.randn(8).expand(4, 8)
    assert_close(copy.deepcopy(written_for(module, [x], {}, judge).load(module))(x), module(x))


@pytest.fixture
def norm(judge):
    task = Task("norm", NORM)
    source = standalone_file("", one_answer(PREPARING, copies=True), coverage_of(task, judge, None))
    return Written(task, source, CORRECT, False)


def test_what_an_answer_prepared_follows_the_weights(cpu_as_gpu, norm):
    module, x = load_source(NORM).Model(16), torch.randn(4, 16)
    fast, calls = norm.load(module), load_source(norm.source).CALLS
    module.weight.grad = torch.ones(16)
    changes = (
        lambda: None,
        lambda: fast.load_state_dict({"weight": torch.randn(16)}),
        torch.optim.Adam(fast.parameters(), 0.1, fused=True).step,
    )
    for change in changes:
        change()
        before, weight = len(calls), module.weight.clone()
        with torch.no_grad():
            assert_close(fast(x), module(x))
        assert len(calls) > before and torch.equal(module.weight, weight)


def test_an_answer_that_keeps_nothing_follows_a_write_through_data(cpu_as_gpu, judge):
    task, module, x = Task("norm", NORM), load_source(NORM).Model(16), torch.randn(4, 16)
    answer = PREPARING.split("        CALLS.append")[0] + PREPARING.splitlines()[-1].removesuffix(" / 2")
    source = standalone_file("", one_answer(answer, copies=True), coverage_of(task, judge, None))
    fast = Written(task, source, CORRECT, False).load(module)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(x), module(x))
            module.weight.data += 1


@pytest.mark.parametrize(
    "body",
    [
        "self.t = self.w.t()",
        "KEPT[0] = self.w * 2",
        "self.w.abs_()",
        "w = self.w; w *= 2",
        "torch.abs(self.w, out=self.w)",
        "at = w + i; tl.store(at, tl.abs(tl.load(w + i)))",
        "functools.cache(f)",
    ],
)
def test_an_answer_that_may_keep_or_change_its_weights_gets_copies(body):
    assert only_reads_weights("def forward(self): tl.store(y + i, tl.load(w + i))")
    assert not only_reads_weights(f"def forward(self): {body}")


@pytest.mark.parametrize("change", ["eps", "eps later", "type", "shape", "constant", "gradients", "autocast"])
def test_a_loaded_module_is_right_with_one_warning_where_it_is_not_verified(cpu_as_gpu, norm, change):
    module = load_source(NORM).Model(16, 0.5 if change == "eps" else 1e-6)
    x, power = torch.randn(3 if change == "shape" else 4, 16), 4 if change == "constant" else 2
    with warnings.catch_warnings(record=True, action="always") as caught, torch.set_grad_enabled(change == "gradients"):
        fast = norm.load(module)
        assert len(caught) == (change == "eps")
        if change == "eps later":
            fast(x), setattr(module, "eps", 0.5)
        if change == "type":
            fast, x = fast.half(), x.half()
        with torch.autocast("cpu", enabled=change == "autocast"):
            for _ in range(2):
                assert_close(got := fast(x, power), module(x, power), rtol=0, atol=0)
    assert [each.category for each in caught] == [FallbackWarning]
    assert got["scaled"].requires_grad == (change == "gradients")


def test_a_standalone_file_checks_how_it_is_used_and_keeps_the_initialisation(norm):
    file, x = load_source(norm.source), torch.randn(4, 16)
    model = file.ModelNew(width=16)
    assert model.state_dict().keys() == {"weight"} and (model.weight == 0.25).all() and "inference" in model.__doc__
    misuses = {
        "constructor arguments": lambda: file.ModelNew(16, eps=0.5),
        "and got .*float16": lambda: model(x.half(), 2),
        r"and got .*\(3, 16\)": lambda: model(x[:3], 2),
        r"and got .*\(1, 4\)": lambda: model(x.t().contiguous().t(), 2),
        "not tensors": lambda: model(x, 4),
        "one NVIDIA GPU": lambda: model(x, 2),
        "a setting": lambda: (setattr(model, "eps", 0.5), model(x, 2)),
    }
    for message, misuse in misuses.items():
        with pytest.raises(ValueError, match=message):
            misuse()
    with pytest.raises(RuntimeError, match="for inference"):
        file.for_inference(lambda: x * 2, [model.weight]).sum().backward()


def test_a_file_refuses_train_mode_only_where_it_matters(judge):
    dropping = NORM.replace("x * self.weight", "torch.dropout(x, 0.5, self.training)")
    assert [coverage_of(Task("t", source), judge, None).eval_only for source in (NORM, dropping)] == [False, True]


class TooLong:
    """A model that has room only for short prompts, and answers those as the writer would."""

    def __init__(self, judge):
        self.judge, self.answered = judge, 0

    def generate(self, prompts, sampling):
        for key, (asked, *_) in prompts.items():
            source = asked["content"].split("```python\n")[1].split("```")[0]
            if "for " in source:
                yield {key: Completion(text="", finish="prompt_too_long", prompt_tokens=9999, tokens=0)}
                continue
            self.answered += 1
            ((_, best, *_),) = tune([Task("part", source)], self.judge, 1)
            yield {key: Completion(text=format_reply("", best.code), finish="stop", prompt_tokens=1, tokens=1)}


STACK = """\
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh() * 2
        return x.t()

def get_inputs():
    return [torch.randn(4, 16)]

def get_init_inputs():
    return []
"""


@pytest.mark.slow
def test_a_graph_too_long_for_a_model_goes_to_it_in_fragments(judge):
    model = TooLong(judge)
    written = write(Task("stack", STACK), model=model, judge=judge, budget=Budget(samples=1))
    assert (written.origin, written.fragments, model.answered) == ("model", 3, 1)
    assert "in 3 fragments" in written.source and judge.judge(written.task, written.source).correct


@pytest.mark.slow
def test_fragments_share_a_batch_and_namesakes_keep_their_own_answers(judge, monkeypatch):
    class Batches(TooLong):
        def generate(self, prompts, sampling):
            sizes.append(len(prompts))
            return super().generate(prompts, sampling)

    sizes, layers = [], "Linear(16 + n, 17 + n) for n"
    monkeypatch.setattr(fragmenting, "TOGETHER", {"cpu": 2})
    source = STACK.replace("Linear(16, 16) for _", layers)
    written = write(Task("stack", source), model=Batches(judge), judge=judge, budget=Budget(samples=1))
    assert sizes == [1, 2, 1] and written.fragments == 3 and judge.judge(written.task, written.source).correct


class Short(TooLong):
    """It answers only a task of at most two operators, with no concatenation and no strided input."""

    def generate(self, prompts, sampling):
        for key, prompt in prompts.items():
            source = prompt[0]["content"].split("```python\n")[1].split("```")[0]
            graph = self.judge.graph(Task("part", source))
            names = [node.name for node in graph.nodes if computes(node)]
            self.asked.append("_".join(names))
            if len(names) > 2 or "cat" in names or not all(spec.is_contiguous for spec in graph.inputs.values()):
                yield {key: Completion(text="", finish="stop", prompt_tokens=1, tokens=0)}
            else:
                yield from super().generate({key: prompt}, sampling)


DENSE = STACK.replace("Linear(16, 16) for _ in range(3)", "Linear(16 + 8 * n, 8) for n in range(2)").replace(
    "layer(x).tanh() * 2", "torch.cat([layer(x), x], 1).tanh() * 2"
)
CHAIN = STACK.replace("range(3)", "range(1)").replace(".tanh() * 2", ".tanh().t().softmax(1).sin()")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "fragments", "asked"),
    [
        (DENSE, 4, ["linear_cat_tanh_mul", "linear", "tanh_mul", "linear", "tanh_mul"]),
        (CHAIN, 3, ["linear_tanh_softmax_sin", "linear_tanh", "softmax_sin", "softmax", "softmax", "sin"]),
    ],
    ids=["dense", "one fragment"],
)
def test_an_unsolved_fragment_is_halved_and_its_copies_are_left_to_pytorch(judge, source, fragments, asked):
    (model := Short(judge)).asked = []
    budget = Budget(samples=1, rounds=1, whole=False)
    written = write(Task("stack", source), model=model, judge=judge, budget=budget)
    assert (model.asked, written.fragments) == (asked, fragments)
    assert judge.judge(written.task, written.source).correct


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        "h = x.t(); (h.sin() * h).cos().t().view(-1)",
        "h = x.sin(); h[:, :4] = x[:, 4:8]; h.tanh().cos()",
        "h = x.sin(); h[:, :4] *= x[:, 4:8]; h.tanh()",
        "h = torch.cat([x.sin(), x.new_zeros(4, 4)], 1); torch.nn.functional.pad(h, (1, 1)).cos()",
    ],
)
def test_fragments_join_whatever_their_layouts_and_the_copies_between_them(judge, forward):
    (model := Short(judge)).asked = []
    source = programs.task(forward, (4, 16))
    written = write(Task("task", source), model=model, judge=judge, budget=Budget(samples=1, rounds=1))
    assert judge.judge(written.task, written.source).correct and not {"cat", "pad", "copy"} & {*model.asked}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        ("F.linear(x, self.w * 0.25)", (8, 16)),
        ("x @ F.normalize(self.w).t()", (8, 16)),
        ("x * self.w.exp() @ x.t()", ()),
    ],
)
def test_a_fragment_of_weights_alone_takes_them_as_inputs(judge, forward, shape):
    (model := Short(judge)).asked = []
    task = Task("task", programs.task(forward, (4, 16), w=f"nn.Parameter(torch.randn({shape}))"))
    written = write(task, model=model, judge=judge, budget=Budget(samples=1, rounds=1, whole=False))
    assert written.fragments > 1 and judge.judge(task, written.source).correct


def test_the_writer_answers_a_whole_task_even_where_a_model_is_not_asked_to(judge):
    written = write(Task("stack", STACK), proposers=["writer", Down(judge)], judge=judge, budget=Budget(whole=False))
    assert (written.origin, written.fragments) == ("writer", 0)


class Down(TooLong):
    """Its server goes away once a prompt fits."""

    def generate(self, prompts, sampling):
        if not any("for " in asked["content"].split("```")[1] for asked, *_ in prompts.values()):
            raise UserError("cannot reach the server")
        return super().generate(prompts, sampling)


def test_a_model_that_fails_on_a_fragment_does_not_make_the_task_unsolved(judge):
    with pytest.raises(UserError, match=r"^cannot reach the server$"):
        write(Task("stack", STACK), model=Down(judge), judge=judge, budget=Budget(samples=1))


@pytest.mark.parametrize(("judge_failed", "error"), [(False, Unsolved), (True, JudgeOutage)])
def test_no_model_is_asked_for_a_fragment_that_is_not_admitted(judge, monkeypatch, judge_failed, error):
    def admit(task):
        return Admission(name=task.name, admitted=task.name == "stack", reason="why", judge_failed=judge_failed)

    monkeypatch.setattr(judge, "admit", admit)
    with pytest.raises(
        error, match=f"{'^linear_tanh_mul' if judge_failed else ', mul'} is not admitted as a task: why"
    ):
        write(Task("stack", STACK), model=Down(judge), judge=judge, budget=Budget(samples=1))


@pytest.mark.parametrize(("status", "error"), [("wrong", Unsolved), ("judge_error", JudgeOutage)])
def test_only_the_files_own_fault_in_its_last_check_makes_the_task_unsolved(judge, monkeypatch, status, error):
    monkeypatch.setattr(judge, "judge_many", lambda pairs: [CORRECT for _ in pairs])
    monkeypatch.setattr(judge, "judge", lambda *_: Verdict(status=status, engine="interpret", message="why"))
    with pytest.raises(error, match=": why"):
        write(Task("stack", STACK), proposers=["writer"], judge=judge)


def test_an_answer_that_numbers_its_weights_gets_them_in_the_judges_order(judge):
    added = "self.layer, self.bias = torch.nn.Linear(16, 16), torch.nn.Parameter(torch.randn(16))"
    body = (
        STACK.split("self.layers =")[0]
        + added
        + "\n    def forward(self, x):\n        return self.layer(x).relu() + self.bias\n"
    )
    task = Task("biases", body + STACK[STACK.index("def get_inputs") :])
    code = Compiler(*as_shown("graph", judge.graph(task), task.source)).answer()
    source = standalone_file("", one_answer(code, True, judge.trace(task).weights), coverage_of(task, judge, None))
    assert "self.w2" in code and judge.judge(task, source).correct


def test_the_writer_answers_first_and_the_file_says_so(judge):
    module = nn.Sequential(nn.LayerNorm(32), nn.GELU())
    written = write(module, [torch.randn(4, 32)], judge=judge)
    assert written.origin == "writer" and written.source.startswith("# Rule-generated")
    assert list(written.load(module).state_dict()) == list(load_source(written.source).ModelNew().state_dict())
    torch.save(load_source(written.source).ModelNew(), io.BytesIO())
    with pytest.raises(Unsolved, match="the writer declines it"):
        write(lambda x: torch.fft.fft(x).real, [torch.randn(4, 8)], proposers=["writer"], judge=judge)


def test_a_module_that_only_holds_the_weights_may_be_loaded(cpu_as_gpu, judge):
    module, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.Tanh()), torch.randn(4, 8)
    with torch.no_grad():
        assert_close(written_for(module, [x], {}, judge).load(nn.ModuleList(module))(x), module(x))


@pytest.mark.slow
def test_with_extra_shapes_the_writer_gives_a_kernel_for_any_size(judge):
    module = nn.Sequential(nn.LayerNorm(32), nn.GELU())
    with judge.variant(extra_shapes=2) as resizing:
        written = write(module, [torch.randn(12, 32)], proposers=["writer"], judge=resizing)
    assert written.origin == "writer" and "also on 2 further shapes" in written.verdict.message


@torch.no_grad()
def test_kernels_that_work_in_place_get_no_inputs_that_share_memory(cpu_as_gpu, judge):
    module, x = as_module(lambda x, y: x.mul_(y.sigmoid()) + y), torch.randn(4, 8)
    written = written_for(module, [x, x + 1], {}, judge)
    (fast := written.load(module))(x, x + 1)
    with pytest.warns(FallbackWarning, match="share memory"):
        fast(x, x[:])
    with pytest.raises(ValueError, match="share memory"):
        load_source(written.source).ModelNew()(x, x[:])
    halves = torch.randn(2, 4, 8)
    expected = module(*halves.clone())
    assert_close(fast(*halves.clone()), expected)
    with pytest.raises(ValueError, match="on one NVIDIA GPU"):  # The check that follows.
        load_source(written.source).ModelNew()(*halves)


def test_views_overlap_when_they_have_a_byte_in_common():
    draw, memory = random.Random(0), torch.zeros(96, dtype=torch.uint8)
    for _ in range(500):
        views, steps = [], [draw.choice([1, 1, 1, 2]) for _ in range(3)]
        for step in steps:
            typed = memory.view(draw.choice([torch.uint8, torch.int16, torch.int32]))
            views.append(typed[draw.randrange(len(typed)) :: step][: draw.randrange(6)])
        used = [
            each[i : i + 1].data_ptr() + b for each in views for i in range(len(each)) for b in range(each.itemsize)
        ]
        found, common = overlapping([*views, memory.clone()]), len(set(used)) < len(used)
        assert found == common or (found and 2 in steps)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh()
        self.second.weight, self.gains, self.keeps = self.first.weight, np.array([3.0]), False

    def forward(self, x):
        if self.keeps:
            self.last = x
        return self.act(self.second(self.first(x))) * float(self.gains[0])


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("change", ["untied", "array", "class", "global hook", "side effect"])
@torch.no_grad()
def test_a_loaded_module_notices_what_no_single_attribute_shows(cpu_as_gpu, judge, monkeypatch, request, change):
    module, x = Tied().eval(), torch.randn(4, 8)
    (fast := written_for(module, [x], {}, judge).load(module))(x)
    match change:
        case "untied":
            module.second.weight = nn.Parameter(torch.randn(8, 8))
        case "array":
            module.gains[0] = 5
        case "class":
            monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.cos())
        case "global hook":
            request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda *call: call[2] * 2).remove)
        case "side effect":
            module.keeps = True
    with pytest.warns(FallbackWarning):
        got = fast(x)
    assert hasattr(module, "last") == module.keeps
    assert_close(got, module(x))
