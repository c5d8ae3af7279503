import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop.policy import Reply, extract, format_reply, opens_thinking

CODE = "import torch\n\nclass ModelNew(torch.nn.Module):\n    pass\n"
DRAFT = "class ModelNew:\n    draft = True\n"

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
pieces = ["```", "```python\n", "\n```\n", "````", "\n", " ", "x = 1", "é", "`", "<", "think>", "class ModelNew:"]
noise = st.lists(st.sampled_from([*pieces, "<think>", "</think>", f"\n```python\n{DRAFT}```\n"]), max_size=12).map(
    "".join
)
codes = st.lists(st.sampled_from(pieces), max_size=10).map(lambda parts: f"{CODE}{''.join(parts)}#\n")
codes = codes.filter(lambda code: "<think>" not in code)


def block(code, language="python"):
    return f"```{language}\n{code}```"


@quick
@given(noise, codes)
def test_a_formatted_reply_reads_back(reasoning, code):
    reply = extract(format_reply(reasoning, code))
    assert reply.code == code
    if "<think>" not in reasoning and "</think>" not in reasoning:
        assert reply.reasoning == reasoning.strip()


@quick
@given(noise, codes, st.booleans())
def test_a_reply_cut_anywhere_has_no_code(reasoning, code, thinking):
    text = format_reply(reasoning, code).removeprefix("<think>" if thinking else "")
    assert extract(text, thinking=thinking).code == code
    assert {extract(text[:end], thinking=thinking).code for end in range(len(text))} == {""}


@quick
@given(noise, noise)
def test_unfinished_reasoning_gives_no_code(before, inside):
    assert extract(f"{before}<think>{inside.replace('</think>', '!')}\n{block(CODE)}").code == ""


@quick
@given(noise)
def test_text_and_messages_agree(text):
    assert extract([{"role": "assistant", "content": text}]) == extract(text)


@pytest.mark.parametrize(
    "text",
    [
        block(CODE),
        CODE,
        block(CODE, ""),
        block(CODE, "Python title=kernel.py"),
        block(CODE).replace("\n", "\r\n"),
        f"Here it is: {block(CODE)} and that is all.",
        f"{block(DRAFT)}\nBetter:\n{block(CODE)}",
        f"{block(CODE)}\nUse it so:\n" + block("print(ModelNew())\n"),
        block("pip install triton\n", "bash") + f"\n{block(CODE)}",
        f"{block(CODE)}\nUse it so:\n```python\nmodel = Mod",
        "1. The answer:\n" + "".join(f"   {line}" for line in block(CODE).splitlines(keepends=True)),
        f"{block(DRAFT)}</think>{block(CODE)}",
        f"<think>a</think>{block(DRAFT)}<think>no</think>{block(CODE)}",
    ],
)
def test_finds_the_answer(text):
    assert extract(text).code == CODE


@pytest.mark.parametrize(
    "text",
    [
        "",
        "I would define\nclass ModelNew with a kernel.",
        "```python\n```",
        block("ls\n", "bash"),
        f"<think>{block(CODE)}</think>I give up.",
        f"{block(CODE)}</think>",
        f"{block(DRAFT)}\nThat is wrong. Instead:\n```python\n{CODE}",
    ],
)
def test_finds_no_answer(text):
    assert extract(text).code == ""


def test_a_block_without_modelnew_goes_to_the_judge():
    assert extract(block("class Model: ...\n")).code == "class Model: ...\n"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("thinking", [False, True])
def test_reasoning_in_its_own_field(field, thinking):
    message = {"role": "assistant", field: block(DRAFT)}
    assert extract([message | {"content": block(CODE)}], thinking=thinking) == Reply(block(DRAFT), CODE)
    assert extract([message | {"content": None}], thinking=thinking) == Reply(block(DRAFT), "")


def test_only_the_last_assistant_message_counts():
    first = {"role": "assistant", "content": block(DRAFT)}
    last = {"role": "assistant", "content": [{"type": "text", "text": block(CODE)}]}
    assert extract([first, last, {"role": "user", "content": block(DRAFT)}]).code == CODE
    assert extract([{"role": "user", "content": block(CODE)}]) == Reply("", "")


def test_a_template_may_open_the_reasoning():
    assert opens_thinking("<|assistant|><think>\n")
    assert not opens_thinking("<|assistant|><think>\n\n</think>\n\n")
    assert extract(f"Perhaps\n{block(CODE)}", thinking=True) == Reply(f"Perhaps\n{block(CODE)}", "")


@pytest.mark.parametrize(("head", "is_code"), [('# Fused.\n"""Two\nlines."""\n\n', True), ("# Title\nProse.\n", False)])
def test_bare_code_may_open_with_comments_and_a_docstring(head, is_code):
    text = f"{head}import torch\nclass ModelNew: ...\n"
    assert extract(text).code == (text if is_code else "")
