"""The compiler's answers, under the judge."""

import ast
import contextlib
import json
import random
import re
import runpy
import subprocess
import sys

import pytest
import triton
from programs import IMAGE, PROGRAMS, task
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelloop import Judge, Settings, Task
from kernelloop.compiler import Compiler, KernelSchedule, NoRule
from kernelloop.core.syntax import parse

QUICK = ["slices", "update", "layer_norm", "cross_entropy", "conv_pool", "attention"]
SLOW = [
    "cache",
    "integers",
    "half",
    "embedding",
    "scatter_add",
    "split_softmax",
    "channels_last_norm",
    "cumsum",
    "long_argmax",
]
SLOW += [
    "pools",
    "mlp",
    "gated",
    "one_pixel",
    "depthwise",
    "transposed_few",
    "transposed_pool",
    "conv_group_norm",
    "gru",
]


def compiled(judge, source, policy="library"):
    return Compiler(judge.graph(Task("task", source)), source, policy=policy)


def choosing(compiler, method):
    options = {unit.name: [each for each in unit.alternatives if each.method == method] for unit in compiler.units()}
    assert any(options.values())
    return {name: found[0] for name, found in options.items() if found}


def drawn(compiler, rng):
    schedule = {}
    for _ in range(2):
        schedule = {unit.name: rng.choice(unit.alternatives) for unit in compiler.units(schedule)} | schedule
    return schedule


def assert_correct(judge, source, answer):
    verdict = judge.judge(Task("task", source), answer)
    assert verdict.status == "correct", verdict.message


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_first_choice_is_correct(judge, name):
    assert_correct(judge, PROGRAMS[name], compiled(judge, PROGRAMS[name], "strict").answer())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("wide_conv", "tma"),
        ("wide_conv", "library"),
        ("wide_transposed", "tma_swapped"),
        ("transposed_conv", "fused"),
        ("conv_group_norm", "fused_twice"),
        ("long_conv", "unfolded"),
        ("split_depth", "swapped"),
        ("lstm", "step"),
        ("lstm", "overlapped"),
        ("gru", "direct"),
    ],
)
def test_a_method_is_correct(judge, name, method):
    compiler = compiled(judge, PROGRAMS[name])
    assert_correct(judge, PROGRAMS[name], compiler.answer(choosing(compiler, method)))


@pytest.mark.parametrize(
    ("forward", "shape", "method"),
    [("x.sum(1)", (2, 9 * 4096), "looped"), ("x.var(0)", (21 * 128, 3), "resident")],
)
def test_a_split_reduction_counts_each_term_once(judge, forward, shape, method):
    source = task(forward, shape)
    compiler = compiled(judge, source)
    answer = compiler.answer(choosing(compiler, method))
    assert "partial_" in answer
    assert_correct(judge, source, answer)


def test_pieces_are_written_to_their_places_in_a_concatenation(judge):
    answer = compiled(judge, PROGRAMS["joined"], "strict").answer()
    assert answer.count("torch.empty") == 1 and answer.count("_kernel[") == 3
    assert_correct(judge, PROGRAMS["joined"], answer)


@pytest.mark.parametrize(
    ("forward", "launches"),
    [
        ("x.sin() * y, x.cos(), (x > y).float()", 1),
        ("x.sin(), y.cos()", 2),
        ("h = x.sin(); h, x * h.sum(0)", 2),
        ("h = x * y; g = h.sin(); g, g * h, x.cos()", 1),
    ],
)
def test_elementwise_outputs_that_read_the_same_input_share_a_kernel(judge, forward, launches):
    source = task(forward, (30, 70), (30, 70))
    answer = compiled(judge, source).answer()
    assert answer.count("_kernel[") <= launches
    assert_correct(judge, source, answer)


def test_a_product_is_our_own_where_the_rest_only_selects(judge):
    """On triangular inputs the selection would be a mere copy of what PyTorch computed, which the judge refuses."""
    assert "tl.dot" in compiled(judge, task("(x @ y).triu()", (40, 40), (40, 40))).answer()
    assert "tl.dot" not in compiled(judge, task("(x @ y).tanh().triu()", (40, 40), (40, 40))).answer()


@pytest.mark.gpu
def test_drawn_schedules_are_correct_on_a_gpu():
    with Judge(Settings(device="cuda")) as judge:
        for name, source in PROGRAMS.items():
            compiler = compiled(judge, source)
            for schedule in {}, drawn(compiler, random.Random(name)):
                assert_correct(judge, source, compiler.answer(schedule))


BARE = ["(x @ y).abs()", "(-(x @ y).abs()).exp()", "(x @ y).triu().abs()", "(x @ y).abs().abs()"]


@pytest.mark.parametrize("forward", BARE)
def test_ptxas_keeps_the_products_whose_magnitude_is_taken(judge, forward, tmp_path):
    answer = compiled(judge, task(forward, (1000, 100), (100, 8192)), "strict").answer()  # ptxas unrolls its loop.
    (file := tmp_path / "answer.py").write_text(answer)
    (kernel,) = (
        each for name, each in runpy.run_path(str(file)).items() if name.endswith("_kernel") and "tl.dot" in each.src
    )
    signature = {name: "constexpr" if name.isupper() else "*fp32" for name in kernel.arg_names}
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if kind == "*fp32"}
    source = ASTSource(kernel, signature, {"ROWS": 128, "COLS": 64}, aligned)
    code = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 4, "num_stages": 3}).asm["sass"]
    assert re.search(r"HGMMA\S* R\d", code), answer


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_products_magnitude_is_correct(judge, device):
    with Judge(Settings(device=device)) if device == "cuda" else contextlib.nullcontext(judge) as judge:
        for forward in BARE if device == "cuda" else BARE[2:3]:
            source = task(forward, (1000, 100), (100, 8192)) if device == "cuda" else task(forward, (40, 48), (48, 40))
            assert_correct(judge, source, compiled(judge, source, "strict").answer())


NAN = "h = (x + 2.5).sqrt(); "


@pytest.mark.parametrize(
    "forward",
    [
        NAN + "h.relu().isnan(), F.max_pool1d(h, 2).isnan(), h.amin(0).isnan(), h.amax(1).isnan(), h.argmax(1)",
        NAN + "h.t().argmin(1), h.view(-1, 40).argmax(0)",
    ],
)
def test_a_nan_spreads_as_in_pytorch(judge, forward):
    source = task(forward, (40, 300))
    assert_correct(judge, source, compiled(judge, source).answer())


def test_whole_numbers_keep_the_digits_that_float32_lacks(judge):
    rounded = "x.floor() - x.ceil() * 3 + x.round() * 5 - x.trunc() * 7"
    replaced = "x.masked_fill(x < 0, 0.0), F.threshold(x, 5.0, 1.0), F.hardtanh(x, -1e11, 1e11)"
    source = task(f"{rounded}, {replaced}", "torch.randint(-(2**40), 2**40, (5, 7))")
    assert_correct(judge, source, compiled(judge, source).answer())


def test_exponentials_of_whole_numbers_are_floats(judge):
    source = task("x.logsumexp(1), x.softmax(0, dtype=torch.float32)", "torch.randint(-4, 4, (5, 7))")
    assert_correct(judge, source, compiled(judge, source).answer())


def test_a_bilinear_layer_keeps_to_float32(judge):
    source = task("self.f(x, y)", (2, 7, 5), (2, 7, 6), f="nn.Bilinear(5, 6, 9)")
    assert_correct(judge, source, compiled(judge, source).answer())


def test_an_index_out_of_range_touches_no_memory(judge):
    reference = task("torch.where((y < 5)[:, None], x[y.clamp(max=4)], -7.0)", (5, 3), "torch.randint(0, 9, (30,))")
    unguarded = task("h = x[y]; torch.where(h.isnan(), -7.0, h)", (5, 3), "torch.randint(0, 5, (30,))")
    assert_correct(judge, reference, compiled(judge, unguarded).answer())


def test_arguments_may_be_nested_and_a_number_is_asserted(judge):
    source = task("x['a'] * y + x['b'][1]", "{'a': torch.randn(5), 'b': [None, torch.randn(5)]}", "0.25")
    answer = compiled(judge, source).answer()
    assert_correct(judge, source, answer)
    assert judge.judge(Task("other", source.replace("0.25", "0.5")), answer).status == "runtime_error"


def test_every_answer_uses_what_it_imports_and_defines(judge):
    graphs = judge.graph_many([Task(name, source) for name, source in PROGRAMS.items()])
    for (name, source), graph in zip(PROGRAMS.items(), graphs, strict=True):
        compiler = Compiler(graph, source)
        schedule = drawn(compiler, random.Random(name))
        tree = parse(compiler.answer(schedule))
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {"ModelNew"}
        aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
        made = {alias.asname or alias.name for alias in aliases} | {getattr(node, "name", "nn") for node in tree.body}
        assert made <= used, name
        assert compiler.reasoning(schedule)


def test_a_schedule_is_data_and_names_the_kernels(judge):
    compiler = compiled(judge, PROGRAMS["conv_group_norm"])
    schedule = compiler.complete(drawn(compiler, random.Random(0)))
    stored = json.dumps({name: choice.model_dump() for name, choice in schedule.items()})
    loaded = {name: KernelSchedule(**choice) for name, choice in json.loads(stored).items()}
    assert compiled(judge, PROGRAMS["conv_group_norm"]).answer(loaded) == compiler.answer(schedule)
    assert compiler.answer({"unknown": KernelSchedule(method="none")}) == compiler.answer(compiler.first())
    assert all(f"def {step}(" in compiler.answer() for unit in compiler.units() for step in unit.steps)


def test_equal_layers_share_a_kernel_and_a_unit(judge):
    layers = "nn.Sequential(*[nn.Sequential(nn.Linear(24, 24), nn.GELU()) for _ in range(40)])"
    compiler = compiled(judge, task("self.f(x)", (9, 24), f=layers))
    assert compiler.answer().count("@triton.jit") == 1
    assert len(compiler.units()) == 2


def test_the_policy_decides_what_the_library_does(judge):
    source = task("self.f(x).relu()", (4096, 4096), f="nn.Linear(4096, 4096)")
    assert "linear(" in compiled(judge, source).answer()
    assert "linear(" not in compiled(judge, source, "strict").answer()
    assert "4,096 terms" in compiled(judge, source).reasoning()


@pytest.mark.parametrize(
    ("forward", "depth", "fused"),
    [
        ("F.gelu(self.f(x))", 128, True),
        ("F.gelu(self.f(x))", 2048, False),
        ("self.f(x).softmax(1)", 128, False),
    ],
)
def test_a_matmul_is_fused_where_its_sum_is_short_and_that_spares_a_pass(judge, forward, depth, fused):
    source = task(forward, (16384, depth), f=f"nn.Linear({depth}, 1024)")
    assert ("tl.dot" in compiled(judge, source).answer()) == fused


def test_a_pool_stays_out_of_a_product_that_it_would_leave_few_programs(judge):
    def fused(batch):
        source = task("F.avg_pool2d(self.f(x).relu(), 7)", (batch, 512, 7, 7), f="nn.Conv2d(512, 512, 1)")
        units = compiled(judge, source, "strict").units()
        return any("conv" in step and "pool" in step for unit in units for step in unit.steps)

    assert fused(8192) and not fused(8)


def test_an_operand_is_packed_only_for_a_product_that_uses_it_often(judge):
    layouts = [compiled(judge, task("x @ y", (m, 2048), (2048, 4096))).units() for m in (256, 4096)]
    assert [[unit.choice.layout for unit in units if "matmul" in unit.kind] for units in layouts] == [[""], ["packed"]]


def test_rows_follow_a_tensor_that_lies_the_other_way(judge):
    source = task("y * x.permute(2, 1, 0).softmax(2)", (40, 6, 24), (24, 6, 40))
    assert_correct(judge, source, compiled(judge, source).answer())


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        ("F.avg_pool1d(x * x.sum(0).tanh(), 2)", (300, 2, 6)),
        ("F.max_pool1d(x.softmax(0), 2)", (130, 2, 64)),
        pytest.param("F.avg_pool1d(x - x.mean(1, keepdim=True), 2).amax(1)", (2, 600, 6), marks=pytest.mark.slow),
        pytest.param("F.avg_pool2d(x.softmax(2), (2, 1))", (1, 4, 9000), marks=pytest.mark.slow),
        pytest.param("F.avg_pool2d(x.softmax(2), (2, 1))", (1, 4, 3000), marks=pytest.mark.slow),
    ],
)
def test_a_pool_may_run_across_the_rows_of_a_long_reduction(judge, forward, shape):
    compiler = compiled(judge, source := task(forward, shape))
    answers = [compiler.answer({unit.name: choice}) for unit in compiler.units() for choice in unit.alternatives]
    for answer in answers[0], answers[-1]:
        assert_correct(judge, source, answer)


def test_search_is_never_offered_one_program_for_a_huge_sum(judge):
    (split,) = (unit for unit in compiled(judge, task("x.sum()", (1 << 30,))).units() if "reduction" in unit.kind)
    assert min(each.splits for each in split.alternatives) >= 1024


def test_offsets_beyond_32_bits_are_computed_in_64(judge):
    assert "tl.int64" in compiled(judge, task("x.softmax(1)", (8192, 300_000))).answer()
    assert "tl.int64" not in compiled(judge, task("x.softmax(1)", (4096, 300_000))).answer()


def test_the_constructor_keeps_helpers_and_drops_what_makes_no_weight(judge):
    source = task("self.f(x).relu()", IMAGE, unused="nn.Dropout()", f="self.make(3)").replace(
        "    def forward", "    def make(self, n):\n        return nn.Conv2d(n, math.isqrt(16), 1)\n\n    def forward"
    )
    answer = compiled(judge, source).answer()
    assert "def make" in answer
    assert "import math" in answer
    assert "Dropout" not in answer


def test_layers_may_be_defined_in_any_order_and_parameters_have_any_name(judge):
    source = task("self.f.inner.weight * input - input2 * step", (3,), (3,), (3,), f="Outer()")
    source = source.replace("x, y, z", "input, input2, step") + (
        "class Outer(nn.Module):\n    def __init__(self):\n        super().__init__()\n        self.inner = Inner(3)\n"
        "class Inner(nn.LayerNorm):\n    pass\n"
    )
    assert_correct(judge, source, compiled(judge, source).answer())


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("x.cummax(1)[0]", "aten.cummax"),
        ("x[x > 0].sum()", "looks at tensor values"),
        ("F.dropout(x, training=True)", "dropout in training"),
        ("x.double().sum().float()", "float64"),
        ("F.avg_pool1d(x.argsort(), 2) + x[:, :2]", "a pool of whole numbers"),
        ("x.sum().unfold(0, 1, 1)", "no axes"),
        ("x.sum().gather(0, x.argmax() * 0)", "no axes"),
        ("x.sum().scatter(0, x.argmax() * 0, 2.5) + x", "no axes"),
    ],
)
def test_what_it_declines_it_explains(judge, forward, reason):
    with pytest.raises(NoRule, match=reason):
        compiled(judge, task(forward, (4, 5)))


def test_importing_it_does_not_import_torch():
    code = "import sys, kernelloop.compiler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
