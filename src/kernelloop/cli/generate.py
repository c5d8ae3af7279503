"""`kernelloop generate`."""

import json
from typing import Annotated, Any, Literal

import typer

from kernelloop.cli import common
from kernelloop.compiler.decoder import Weights
from kernelloop.core.progress import printable, say
from kernelloop.sandbox.types import Device


def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face folder or name.")],
    prompt: Annotated[list[str], typer.Option(help="The text to continue. Give up to 8, to decode them together.")],
    max_new_tokens: int = 128,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt in the chat template, as a message.")] = False,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that add up to this.")] = 1,
    seed: int = 0,
    stop_token_id: Annotated[list[int] | None, typer.Option(help="Stop here too; may be repeated.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the model's end tokens.")] = False,
    weights: Annotated[Weights, typer.Option(help="Quantise the layers' matrices as they load.")] = "float",
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        typer.Option(show_default="as saved on a GPU, float32 on a CPU"),
    ] = None,
    device: Annotated[
        Device | None, typer.Option(help="cpu interprets the kernel, slowly.", show_default="cuda if present")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="First search for the fastest tiles, and save them.")] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Generate text through the looped kernel, one launch a token."""
    from kernelloop.inference import generation

    streams = len(prompt) == 1 and not as_json
    continuations = generation.generate(
        model,
        prompt,
        weights=weights,
        dtype=dtype,
        device=device,
        tune=tune,
        streamer=_printer if streams else None,
        max_new_tokens=max_new_tokens,
        chat=chat,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        stop_token_ids=stop_token_id or (),
        ignore_eos=ignore_eos,
    )
    for number, continuation in enumerate(continuations, 1):
        if as_json:
            print(json.dumps({"version": 1} | continuation.model_dump()))
        elif not streams:
            print(f"[{number}] {_as_text(continuation.text or '')}")
    count = sum(len(continuation.token_ids) for continuation in continuations)
    say(f"{count:,} tokens, at {continuations[0].tokens_per_second:,.1f} a second")


def _printer(tokenizer: Any) -> Any:
    import transformers

    class Printer(transformers.TextStreamer):
        """Prints each word as it comes."""

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(_as_text(text), stream_end)

    return Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def _as_text(text: str) -> str:
    """With its lines and tabs, and nothing else that a terminal would act on."""
    return "".join(character if character in "\n\t" else printable(character) for character in text)
