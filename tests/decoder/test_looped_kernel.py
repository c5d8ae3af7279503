"""The printed kernel by itself: against its task for features drawn at random, and under the race detector."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kernelloop.compiler.decoder import LoopSchedule
from kernelloop.compiler.specialise import Code, specialise
from kernelloop.inference.generation import LoopedModel, kernel
from kernelloop.sandbox.interpreter.machine import Machine
from kernelloop.sandbox.interpreter.pointers import ANYWHERE, origins
from kernelloop.sandbox.interpreter.races import RaceDetector
from kernelloop.tasks import decoder
from kernelloop.tasks.decoder import Config, Features, Spec

TEXT = """\
def f(x, bias: ARCH.bias, cap: ARCH.cap):
    if ARCH.bias and x > 1:
        x = g(x, bias if ARCH.bias else ...)
    elif ARCH.cap:
        # Kept.
        x = min(x, ARCH.cap)
    elif x > 0:
        x = ARCH.code
    if ARCH.cap or x:
        return x"""


def test_specialising_leaves_only_what_applies():
    assert specialise(TEXT, SimpleNamespace(bias=False, cap=2.5)) == (
        "def f(x, cap):\n    # Kept.\n    x = min(x, 2.5)\n    return x"
    )
    assert specialise(TEXT, SimpleNamespace(bias=True, cap=None, code=Code("x % 2"))) == (
        "def f(x, bias):\n    if x > 1:\n        x = g(x, bias)\n    elif x > 0:\n        x = x % 2\n"
        "    if x:\n        return x"
    )


@pytest.mark.parametrize("pattern", [(True, False), (False, False, True), (True, False, True, True, False)])
def test_a_pattern_of_sliding_layers_is_printed_as_its_test(pattern):
    slides = Config("m", 1, 1, 1, 1, 1, 1, 1, features=Features(window=4, sliding=pattern)).variant().slides
    assert tuple(eval(slides, {"layer": layer}) for layer in range(2 * len(pattern))) == 2 * pattern


@pytest.fixture
def races_refused(monkeypatch):
    def watched(module, memory, grid, deadline, _):
        reach = {op: {ANYWHERE} for op in origins(module)}
        return Machine(module, memory, grid, deadline, RaceDetector(module, memory, reach, grid, 128))

    monkeypatch.setattr(kernel, "Machine", watched)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=1))


def assert_answer_is_right(spec, tolerance=2e-4, **changes):
    variant = replace(spec.variant, schedule=replace(spec.variant.schedule, programs_per_sm=3, **changes))
    task, answer = (
        kernel.load_source(spec.task.source),
        kernel.load_source(variant.kernel("Stack"), kernel.InterpretedKernel),
    )
    torch.manual_seed(0)
    reference, model = task.Model(*task.get_init_inputs()), answer.ModelNew(*task.get_init_inputs())
    model.load_state_dict(reference.state_dict())
    ours = task.get_inputs()
    theirs = [tensor.clone() for tensor in ours]
    torch.testing.assert_close([model(*ours), ours], [reference(*theirs), theirs], rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("races_refused")
@pytest.mark.parametrize(("batch", "dtype", "tolerance"), [(3, "float32", 2e-4), (1, "bfloat16", 0.06)])
def test_tall_tiles_that_merge_the_splits_of_heads_that_straddle_them(batch, dtype, tolerance):
    spec = Spec("layer", Config("odd", 1, 144, 72, 6, 2, 24, 100), batch, 200, dtype)
    assert_answer_is_right(spec, tolerance, mlp_rows=64, late_merge=True, parts=4)


@pytest.mark.usefixtures("races_refused")
@pytest.mark.slow
def test_features_that_no_checkpoint_has():
    features = Features("gelu", gated=False, mlp_bias=True, post_norm=True, branch_scale=0.5, weights="int8")
    assert_answer_is_right(Spec("layer", Config("odd", 1, 144, 40, 6, 2, 24, 100, features=features), 1, 70, "float32"))


@pytest.mark.usefixtures("races_refused")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_features_drawn_at_random(seed):
    spec = decoder.training(18, "tiny", seed, features=True)[-1]
    assert spec.kind == "step"
    assert_answer_is_right(replace(spec, batch=min(spec.batch, 2), config=replace(spec.config, layers=2)))


@pytest.mark.usefixtures("races_refused")
@pytest.mark.slow
def test_sampling_from_a_mixture_has_no_races(small_model):
    model = small_model("mixtral", num_hidden_layers=1)
    looped = LoopedModel(model, schedule=LoopSchedule(16, 64, 64, 64, 2, 4, 3))
    made = looped.generate([[3, 4], [5]], max_new_tokens=2, temperature=1, top_p=0.001)
    expected = [model.generate(torch.tensor([own]), max_new_tokens=2)[0, -2:].tolist() for own in ([3, 4], [5])]
    assert [list(own.token_ids) for own in made] == expected
