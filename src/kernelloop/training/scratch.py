"""A small Llama with random weights and a tokenizer of its own, in the standard Hugging Face format."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase, PreTrainedTokenizerFast, logging

from kernelloop.training.config import Scratch

PAD, END = "<|pad|>", "<|end|>"
ROLES = ("<|system|>", "<|user|>", "<|assistant|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# A name or a number is the same tokens wherever it stands, so that copying it from the prompt is one skill and not one
# for each neighbour. Only a word of prose takes the space before it, which halves the length of the reasoning.
_AFTER_KEYWORD = "".join(rf"(?<!\b{word})" for word in ("return", "in", "if", "else", "for", "def", "class"))
_PIECES = (
    r"(?:tl|torch|triton|nn|libdevice)\.\w+",
    rf"(?<=[A-Za-z]){_AFTER_KEYWORD} [A-Za-z_]\w*",
    r"[A-Za-z_]\w*",
    r"[0-9]|[-.](?=[0-9])",
    r"(?:(?![-.][0-9])[^A-Za-z_0-9])+",
)
# One token for such a line would hide a name or a number that the model must copy, look up or choose.
_VARIABLE_LINE = re.compile(r"\b[xpt]\d+\b|=\s?\[?-?\d|\b\d\d|\(\d\)$|self\.|__init__\(self")

MAX_TEXTS = 4000


def train_tokenizer(texts: Sequence[str], shape: Scratch) -> PreTrainedTokenizerBase:
    """Byte-level BPE, so any text can be written. A line that many of `texts` hold is one token."""
    texts = texts[:: max(1, len(texts) // MAX_TEXTS)]
    counts = Counter(line for text in texts for line in set(text.splitlines(keepends=True)))
    least = max(2, shape.line_share * len(texts))
    common = [line for line, count in counts.items() if count > least and _is_boilerplate(line)]
    lines = sorted(common, key=lambda line: (-counts[line], line))[: (shape.vocabulary - 256) // 4]

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(_PIECES)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=shape.vocabulary - len(lines),
        min_frequency=max(2, len(texts) // 200),  # Rare names stay in pieces, as unseen names will be.
        special_tokens=[PAD, END, *ROLES],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([AddedToken(line, normalized=False) for line in lines])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=PAD,
        eos_token=END,
        chat_template=CHAT_TEMPLATE,
        model_max_length=shape.context,
        model_input_names=["input_ids", "attention_mask"],
    )


def _is_boilerplate(line: str) -> bool:
    return line.endswith("\n") and line.isascii() and bool(line.strip()) and not _VARIABLE_LINE.search(line)


def architecture(shape: Scratch, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=-(-vocabulary // 64) * 64,
        hidden_size=shape.width,
        intermediate_size=-(-shape.width * 8 // 3 // 64) * 64,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.context,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def create(shape: Scratch, tokenizer: PreTrainedTokenizerBase, folder: Path, seed: int) -> None:
    """Save an untrained model. The same arguments give the same weights."""
    logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        LlamaForCausalLM(architecture(shape, tokenizer, len(tokenizer))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
