from kernelloop.policy import build_prompt
from kernelloop.sandbox import TensorSpec, Trace, TracedOp
from kernelloop.tasks import Task

SPEC = TensorSpec(dtype="float32", shape=(4, 8), stride=(8, 1))


def prompt(source="class Model: ...\n", policy="library", ops=1, args=("x0",), weights=0, library=None):
    trace = Trace(
        inputs={"x0": SPEC},
        weights={f"w{index}": SPEC for index in range(weights)},
        ops=tuple(TracedOp(name="relu", args=args, results={f"t{index}": SPEC}) for index in range(ops)),
        outputs=(SPEC,),
        library=library or {},
        precision="float32",
    )
    (message,) = build_prompt(Task("secret_name", source), trace, policy=policy, target="sm_90 with 132 SMs")
    assert message["role"] == "user"
    return message["content"]


def test_the_text_that_checkpoints_were_trained_on_does_not_drift():
    assert prompt(weights=1) == (
        "Write ModelNew: Model with fast Triton kernels, in one Python block.\n"
        "PyTorch may only allocate, view and copy.\n"
        "Precision: float32. GPU: sm_90 with 132 SMs.\n"
        "```python\nclass Model: ...\n```\n"
        "Trace:\nx0: float32[4, 8]\nw0: float32[4, 8]\nt0 = relu(x0): float32[4, 8]"
    )


def test_the_rule_follows_the_policy():
    library = {"matmul": 2, "convolution": 0}
    assert "copy and call: 2 matmul.\n" in prompt(library=library)
    assert "matmul" not in prompt(policy="strict", library=library)
    assert "may do any part" in prompt(policy="mixed", library=library)


def test_a_huge_trace_is_capped_and_says_so():
    text = prompt(ops=1000, weights=500, args=("t0",) * 300)
    assert "... 953 more ops" in text and "... 477 more weights" in text
    assert text.splitlines()[-1].startswith("t999 = ") and text.endswith("float32[4, 8]")
    assert len(text) < 13_000


def test_backticks_in_a_task_do_not_end_its_block():
    assert '````python\n"""\n```\n"""\n````' in prompt('"""\n```\n"""\n')
