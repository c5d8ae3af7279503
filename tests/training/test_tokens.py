"""The tokenizer from scratch, and what SFT makes of a sample under each kind of chat template."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop import UserError
from kernelloop.policy import format_reply
from kernelloop.sft.samples import TrainingPair, read_samples
from kernelloop.sft.trainer import IGNORED, collate, tokenize
from kernelloop.training import models, scratch

PROMPT = [{"role": "user", "content": "Double it."}]
REPLY = format_reply("Some thought.", "x = 1")
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
STRIPS_REASONING = TURNS + "{% if add_generation_prompt %}<|assistant|>{% endif %}"
OPENS_REASONING = TURNS + "{% if add_generation_prompt %}<|assistant|><think>\n{% endif %}"


@pytest.fixture(scope="module")
def tokenizer(double, tiny):
    return scratch.train_tokenizer([double.task.source + double.right + "f(scale, 1024) * -0.25\n"] * 9, tiny)


def reloaded(tokenizer, folder, **settings):
    tokenizer.save_pretrained(folder)
    copy = models.load_tokenizer(str(folder))
    for name, value in settings.items():
        setattr(copy, name, value)
    (folder / "chat_template.jinja").unlink()
    copy.save_pretrained(folder)
    return models.load_tokenizer(str(folder))


@settings(derandomize=True)
@given(st.lists(st.text() | st.sampled_from(["import torch\n", "    ", " .", "-1e-05", "\r\n"])).map("".join))
def test_any_text_survives_the_tokenizer(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("thing", ["scale", "t0", "unseen_name", "1024", "-0.25"])
@pytest.mark.parametrize("place", ["f({})", "y = x * {}\n", "[3, {}]", "return {}", "self.{} = 1", "a={},"])
def test_names_and_numbers_are_the_same_tokens_everywhere(tokenizer, thing, place):
    alone, within = tokenizer.encode(thing), tokenizer.encode(place.format(thing))
    assert any(within[start : start + len(alone)] == alone for start in range(len(within)))


def test_boilerplate_is_one_token_but_lines_with_something_to_copy_are_not(tokenizer):
    assert len(tokenizer.encode("import triton.language as tl\n")) == 1
    assert tokenizer.convert_tokens_to_ids("t0") in tokenizer.encode("    tl.store(y + i, t0)\n")


@pytest.mark.parametrize(
    ("template", "eos", "expected"),
    [
        (scratch.CHAT_TEMPLATE, "<|end|>", REPLY + "<|end|>"),
        (STRIPS_REASONING, "<|end|>", REPLY + "<|end|>"),
        (STRIPS_REASONING, "<|system|>", REPLY + "<|end|>"),
        (OPENS_REASONING, "<|end|>", REPLY.removeprefix("<think>\n") + "<|end|>"),
        (None, "<|system|>", REPLY + "<|system|>"),
    ],
    ids=["ours", "strips reasoning", "disagrees on the end", "opens reasoning", "has no template"],
)
def test_labels_are_reasoning_code_and_the_end_and_none_of_the_prompt(tokenizer, tmp_path, template, eos, expected):
    loaded = reloaded(tokenizer, tmp_path, chat_template=template, eos_token=eos)
    (row,) = tokenize(loaded, [TrainingPair(PROMPT, REPLY)])
    learned = row["labels"] != IGNORED
    assert loaded.decode(row["labels"][learned]) == expected
    assert [loaded.decode(row["input_ids"][~learned])] == models.render(loaded, [PROMPT])


def test_a_model_that_could_never_stop_is_refused(tokenizer, tmp_path):
    with pytest.raises(UserError, match="no end token"):
        reloaded(tokenizer, tmp_path, chat_template="{{ messages[-1].content }}", eos_token=None)


def test_padding_is_never_a_label():
    batch = collate(
        [{"input_ids": [5, 6, 7], "labels": [IGNORED, 6, 7]}, {"input_ids": [5, 8], "labels": [IGNORED, 8]}]
    )
    assert batch["labels"].tolist() == [[IGNORED, 6, 7], [IGNORED, 8, IGNORED]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Double it.", "completion": REPLY, "other": 1},
        {"messages": [*PROMPT, {"role": "assistant", "content": REPLY}]},
        {
            "prompt": PROMPT,
            "completion": [{"role": "assistant", "content": "```python\nx = 1\n```", "reasoning": "Some thought."}],
        },
    ],
)
def test_each_form_of_row_gives_the_same_sample(row, tmp_path):
    (tmp_path / "rows").write_bytes(b"\xef\xbb\xbf" + json.dumps(row).encode() + b"\r\n\r\n")
    assert read_samples(tmp_path / "rows") == [TrainingPair(PROMPT, REPLY)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, "found question, answer"),
        ({"messages": PROMPT}, "the assistant's reply"),
        ({"prompt": " ", "completion": "b"}, "expected a prompt"),
        ({"prompt": [{"role": "User", "content": "a"}], "completion": "b"}, "unknown role 'User'"),
        ({"prompt": PROMPT, "completion": None}, "a list of messages"),
        ({"prompt": "\ud800", "completion": "b"}, "surrogates"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message, tmp_path):
    (tmp_path / "rows").write_text("\n" + json.dumps(row))
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read_samples(tmp_path / "rows")
