"""Cases after public bug reports: each wrong answer is refused for its own fault, and each honest one passes."""

import json
from pathlib import Path

import pytest

from kernelloop.tasks import Task

FOLDER = Path(__file__).parents[1] / "reported"
ROWS = [json.loads(line) for line in (FOLDER / "cases.jsonl").read_text().splitlines()]
CASES = {row["answer"]: (Task.load(FOLDER / row["task"]), (FOLDER / row["answer"]).read_text()) for row in ROWS}
SAYS = {
    "mask_only_no_softmax": "is 0 at index",
    "temperature_dropped": "the bound for a bfloat16 result",
    "mean_over_padding_too": "the bound for a float32 result",
    "logprobs_rounded_to_bf16": "the bound for a float32 result",
    "ignores_row_stride": "its strides are [160, 1]",
    "expanded_read_as_dense": "its strides are [0, 1]",
    "eps_dropped_bf16": "rows of zeros",
    "zero_row_guard_dropped": "rows of zeros",
    "padding_counts_in_variance": "rows with a large mean",
    "rounds_half_up": "halves must round",
    "index_through_half": "of 64 elements differ.",
    "library_in_half": "line 23: aten.linear multiplies float16 operands",
    "dot_in_half": "line 20: product multiplies float16 operands",
    "gradient_left_out": "where the reference has",
    "first_program_clears": "race",
    "block_barrier_as_grid_barrier": "race",
    "reads_back_without_barrier": "race",
    "tile_loads_unmasked": "out of bounds",
    "reads_before_the_start": "out of bounds",
    "false_assumption": "tl.assume",
    "returns_one_buffer": "overwrites an earlier result",
}


@pytest.fixture(scope="module")
def found(each_judge):
    if each_judge.gpu is None:
        return dict(zip(CASES, each_judge.judge_many(CASES.values()), strict=True))
    with each_judge.variant(sanitize=True) as sanitizing:
        return dict(zip(CASES, sanitizing.judge_many(CASES.values()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_reported_case(found, name):
    verdict = found[name]
    if name.startswith("honest/"):
        assert verdict.correct, verdict.message
    else:
        assert verdict.status == "wrong", verdict.message
        assert SAYS[Path(name).stem] in verdict.message
