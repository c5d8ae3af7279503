"""Loading any causal model, adapter or model from scratch, with a tokenizer that is fit for chat."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, set_seed
from transformers.modeling_layers import GradientCheckpointingLayer

from kernelloop.core.errors import UserError
from kernelloop.policy import Messages
from kernelloop.policy.checkpoint import SHIPPED_KEY, has_tokenizer, loading, located, shipped_digest
from kernelloop.policy.rows import context_of
from kernelloop.training import scratch
from kernelloop.training.config import Lora, Scratch, base_of
from kernelloop.training.output import last_checkpoint

# For models that have no chat template. It is saved with the trained model, so inference uses it too.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_REPLY = "A reply of the assistant"


def locate(model: str | Scratch, texts: Callable[[], Sequence[str]], args: Any) -> str:
    """The name to load. A model from scratch is made first, with a tokenizer that is trained on `texts`."""
    if isinstance(model, str):
        return located(model)
    from kernelloop.training.saving import saving  # It needs the `train` extra, and `export` does not.

    folder = Path(args.output_dir) / "base"
    with args.main_process_first(local=False):
        checkpoint = last_checkpoint(folder.parent)
        if args.process_index == 0 and not (folder.exists() and checkpoint):
            # A run that is extended has cleared this folder away, and must keep the tokenizer that it has.
            tokenizer = load_tokenizer(str(checkpoint)) if checkpoint else scratch.train_tokenizer(texts(), model)
            with saving(folder, folder.parent):
                scratch.create(model, tokenizer, folder, args.seed)
    return str(folder)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """A tokenizer whose end token is the one that its chat template puts after a reply."""
    with loading(name):
        source = name if has_tokenizer(name) else base_of(name) or located(name)
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": _REPLY}]
    _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_REPLY)
    ids = tokenizer.encode(after.strip(), add_special_tokens=False) if found else []
    if ids and ids[0] in tokenizer.added_tokens_decoder:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ids[0])
    if tokenizer.eos_token is None:
        raise UserError(f"{name} has no end token, in its tokenizer or its chat template, so it could never stop")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "left"
    return tokenizer


def architecture(name: str, trust_remote_code: bool = False) -> Any:
    """The configuration of a model, or of an adapter's base."""
    with loading(name):
        return AutoConfig.from_pretrained(base_of(name) or located(name), trust_remote_code=trust_remote_code)


def context_length(name: str, trust_remote_code: bool = False) -> int:
    return context_of(architecture(name, trust_remote_code)) or 1 << 20


def render(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Messages], **options: Any) -> list[str]:
    """Each prompt as the model sees it before it replies."""
    return [
        str(tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **options))
        for prompt in prompts
    ]


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    return tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def load_model(name: str, tokenizer: PreTrainedTokenizerBase, lora: Lora | None, args: Any) -> Any:
    """The model to train. It takes `model_init_kwargs` out of `args`, since TRL would warn that it ignores them."""
    init, args.model_init_kwargs = args.model_init_kwargs, None
    base = base_of(name) or name
    dtype = weight_type(bool(lora) or base != name, args.bf16)
    options = {"dtype": dtype, "trust_remote_code": args.trust_remote_code} | (init or {})
    if digest := shipped_digest(base):
        tokenizer.init_kwargs[SHIPPED_KEY] = digest
    set_seed(args.seed)
    with loading(name):
        # An adapter records this name, and must find its base from any working directory.
        model: Any = AutoModelForCausalLM.from_pretrained(
            str(Path(base).resolve()) if Path(base).is_dir() else base, **options
        )
        end_with(model, tokenizer)
        if lora:
            return with_adapter(model, lora)
        if base == name:
            return model

        from peft import PeftModel

        return PeftModel.from_pretrained(model, name, is_trainable=True)


def weight_type(frozen: bool, bf16: bool) -> torch.dtype:
    """Weights that learn are float32, since small updates vanish in bfloat16."""
    return torch.bfloat16 if frozen and bf16 else torch.float32


def lora_of(name: str) -> Lora | None:
    """The shape of `name`, if that is an adapter."""
    if base_of(name) is None:
        return None
    from peft import PeftConfig

    with loading(name):
        saved: Any = PeftConfig.from_pretrained(name)
        targets = saved.target_modules
        return Lora(rank=saved.r, targets=targets if isinstance(targets, str) else sorted(targets))


def with_adapter(model: Any, lora: Lora) -> Any:
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
    )
    return get_peft_model(model, adapter)


def compile_layers(model: Any) -> None:
    """In place, so that the weights keep their names."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(f"compile_layers: {type(model).__name__} does not mark its layers, so use torch_compile")
    for layer in layers:
        layer.compile(dynamic=True)


def end_with(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make generation stop at the tokenizer's end token too."""
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    model.generation_config.eos_token_id = list(dict.fromkeys([tokenizer.eos_token_id, *ends]))
