import hashlib
import inspect
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.data import CurateConfig
from kernelloop.data.synthesis import synthesise
from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.screen import sound
from kernelloop.tasks.synthesis.types import Program, ProgramStep

NARROW = {"families": ["pointwise"], "ops": ["relu", "sigmoid", "abs", "add"], "surface": "plain", "constants": 2}
BLOCKS = ("branches", "transformer", "conv_block", "module", "network", "expression")
CHAINS = tuple(family for family in CurateConfig().families if family != "decoder")


def load(source):
    names = {}
    exec(source, names)
    return names["Model"](*names["get_init_inputs"]()), names["get_inputs"]


def test_the_seed_decides_the_tasks():
    first, again, other = (list(synthesise(CurateConfig(seed=seed, tasks=20, test_tasks=5))) for seed in (1, 1, 2))
    assert first == again
    assert not {row.source for row in first} & {row.source for row in other}


@settings(max_examples=10, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10_000), options=st.sampled_from([{}, NARROW, {"families": BLOCKS}]))
def test_test_tasks_share_no_program_with_the_others(seed, options):
    rows = list(synthesise(CurateConfig(seed=seed, tasks=100, test_tasks=20, rl_tasks=10, **options)))
    assert len({row.source for row in rows}) == len({row.name for row in rows}) == 130
    tested, trained = ({r.program for r in rows if (r.split == "test") == side} for side in (True, False))
    assert not tested & trained


def test_a_share_of_the_training_tasks_is_tiny_and_no_other_task():
    rows = list(synthesise(CurateConfig(size="gpu", tiny_share=0.5, tasks=100, test_tasks=9, families=["softmax"])))
    with torch.device("meta"):
        tiny = [row.split for row in rows if load(row.source)[1]()[0].numel() < 1 << 20]
    assert 35 < len(tiny) < 65 and set(tiny) == {"train"}


def test_held_out_pairs_are_tested_and_never_trained_on():
    options = NARROW | {"ops": ["relu", "sigmoid", "abs", "tanh", "neg", "gelu"], "length": (2, 4)}
    rows = list(synthesise(CurateConfig(tasks=100, test_tasks=10, held_out_pairs=0.2, **options)))
    trained = {pair for row in rows if row.split == "train" for pair in itertools.pairwise(row.program.split())}
    new = [row for row in rows if row.group == "new_pair"]
    assert len(new) == 5
    assert all(set(itertools.pairwise(row.program.split())) - trained for row in new)


def test_tasks_run_and_few_are_left_for_admission_to_refuse():
    torch.manual_seed(0)
    degenerate = []
    for row in synthesise(CurateConfig(tasks=300, test_tasks=1)):
        assert row.task.problem() is None
        if row.group == "decoder":
            continue
        model, draw = load(row.source)
        inputs = draw()
        with torch.no_grad():
            y, other = model.eval()(*inputs), model(*draw())
        assert y.isfinite().all(), row.source
        degenerate += [row.source] * (torch.equal(inputs[0], y) or torch.equal(y, other))
    assert len(degenerate) <= 3, degenerate  # Such as a learned limit that falls below every value.


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({}, "3f3ff5df71b2"),
        ({"surface": "tidy"}, "42399e943ea8"),
        ({"surface": "plain"}, "b97e08602985"),
        ({"size": "gpu"}, "86782e4e64c3"),
    ],
)
def test_the_first_releases_settings_draw_the_same_tasks(options, digest):
    rows = synthesise(CurateConfig(tasks=60, test_tasks=10, families=CHAINS, **options))
    drawn = [(row.split, row.task, row.program) for row in rows]
    assert hashlib.sha256(repr(drawn).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize("families", [BLOCKS, CHAINS], ids=["blocks", "chains"])
def test_tasks_run_in_16_bits_and_backward(families):
    torch.manual_seed(0)
    config, seen = CurateConfig(tasks=150, test_tasks=1, families=families, half_share=0.4, backward_share=0.5), set()
    for row in synthesise(config):
        model, draw = load(row.source)
        inputs, backward = draw(), row.program.endswith(" backward")
        with torch.no_grad():
            outputs = model.eval()(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert all(y.isfinite().all() for y in outputs), row.source
        assert backward == row.group.endswith("_backward")
        for dtype in {"float16", "bfloat16"} & set(row.program.split()):
            assert {y.dtype for y in outputs if y.is_floating_point()} <= {getattr(torch, dtype)}, row.source
            seen.add((dtype, backward))
        if backward:
            floats = [x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point()]
            given = sum("grad_output" in name for name in inspect.signature(model.forward).parameters)
            assert [y.shape for y in outputs] == [x.shape for x in (*floats[:-given], *model.parameters())], row.source
    assert len(seen) == 4


def test_a_share_leaves_the_other_tasks_as_they_were():
    plain, mixed = (synthesise(CurateConfig(tasks=40, test_tasks=1, backward_share=share)) for share in (0, 0.5))
    same = [a == b for a, b in zip(plain, mixed, strict=True) if not b.program.endswith(" backward")]
    assert 10 < len(same) < 35 and all(same)


def test_large_tasks_have_short_and_long_rows_and_few_and_many_channels():
    def first_inputs(*families):
        rows = synthesise(CurateConfig(size="large", tasks=60, test_tasks=1, families=families))
        with torch.device("meta"):
            return [load(row.source)[1]()[0] for row in rows]

    rows, images = first_inputs("softmax"), first_inputs("conv", "conv_block")
    assert min(x.shape[-1] for x in rows) <= 16 and max(x.shape[-1] for x in rows) >= 1 << 16
    assert min(x.shape[1] for x in images) <= 3 and max(x.shape[1] for x in images) >= 256
    assert 1 << 25 < max(x.numel() for x in rows + images) <= 1 << 27


def test_large_convolutions_are_often_common_layers_with_a_pool():
    config = CurateConfig(size="large", tasks=200, test_tasks=1, families=["conv"], length=(2, 3))
    programs = [row.program for row in synthesise(config)]
    assert sum("kernel_size=3,stride=2,padding=1" in program for program in programs) >= 15
    assert sum("pool" in program for program in programs) >= 35


def test_gpu_tasks_hold_one_to_eight_million_elements():
    for row in synthesise(CurateConfig(size="gpu", tasks=60, test_tasks=1, families=("pointwise", "norm", "softmax"))):
        with torch.device("meta"):
            x = load(row.source)[1]()[0]
        assert 1 << 20 <= x.numel() <= 1 << 23


def test_a_narrow_config_gives_short_tasks_of_its_ops_only():
    for row in synthesise(CurateConfig(tasks=50, test_tasks=5, length=(2, 3), **NARROW)):
        assert set(row.program.split()) <= {"relu", "sigmoid", "abs", "add(1.0)", "add(0.5)"}
        assert row.operators in (2, 3)
        assert len(row.source) < 300


def test_every_operator_is_drawn():
    programs = [row.program for row in synthesise(CurateConfig(tasks=2500, test_tasks=1))]
    drawn = {word.split("(")[0] for word in itertools.chain(*map(str.split, programs))}
    assert drawn >= {name.replace("hardtanh", "clamp") for name in OPS}


def test_evaluation_chains_are_never_drawn():
    config = CurateConfig(
        families=("linear",), ops=("linear", "relu", "divide", "mish"), length=(3, 3), tasks=30, test_tasks=2
    )
    tails = {tuple(word.split("(")[0] for word in row.program.split()[1:]) for row in synthesise(config)}
    assert ("divide", "relu") in tails
    assert not tails & {("relu", "divide"), ("mish", "mish")}


@pytest.mark.parametrize(
    ("steps", "signed", "expected"),
    [
        ([ProgramStep("relu")], True, True),
        ([ProgramStep("relu")], False, False),  # the identity on its own inputs
        ([ProgramStep("sigmoid"), ProgramStep("abs")], True, False),  # an idle step
        ([ProgramStep("tanh"), ProgramStep("neg"), ProgramStep("neg")], True, False),  # a step undone
        ([ProgramStep("abs"), ProgramStep("neg"), ProgramStep("relu")], True, False),  # all zeros
        ([ProgramStep("subtract", (2.0,)), ProgramStep("relu")], True, False),  # nearly all zeros
        ([ProgramStep("sum", width=128), ProgramStep("tanh")], False, False),  # saturated
        ([ProgramStep("min", width=128), ProgramStep("softplus")], True, False),  # underflows on large inputs
        (
            [ProgramStep("multiply", (0.1,)), ProgramStep("add", (3.0,)), ProgramStep("layer_norm", width=128)],
            True,
            False,
        ),  # cancellation
    ],
)
def test_screening(steps, signed, expected):
    assert sound(Program("pointwise", tuple(steps), (8, 128), signed)) is expected


def test_too_few_programs_is_a_user_error():
    config = CurateConfig(families=("pointwise",), ops=("relu",), length=(1, 1), surface="plain")
    with pytest.raises(UserError, match="widen ops"):
        list(synthesise(config))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"task": 3}, "unknown key 'task'"),
        ({"ops": ["rellu"]}, "unknown operator 'rellu'"),
        ({"ops": ["relu"]}, "no operator for the family 'reduction'"),
        ({"length": [3, 2]}, "length: expected"),
        ({"length": [1, 1], "surface": "tidy"}, "at least 2 steps"),
        ({"tasks": 10**9}, "tasks: "),
    ],
)
def test_bad_settings_are_named(values, message):
    with pytest.raises(UserError, match=message):
        validate(CurateConfig, values, "recipe")
