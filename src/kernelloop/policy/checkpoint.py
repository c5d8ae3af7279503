"""Finds a Hugging Face model or PEFT adapter, in a folder or on the hub, without importing torch."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from kernelloop.core.errors import UserError, cannot
from kernelloop.core.files import read_text
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy.generation import Completion, Sampling
from kernelloop.policy.prompt import Messages
from kernelloop.sandbox.types import Device

SHIPPED = "shipped"
"""The name of the model that comes with the package. A folder of that name is `./shipped`."""
ADAPTER, CONFIG = "adapter_config.json", "config.json"
TOKENIZER, STYLE_KEY = "tokenizer_config.json", "kernelloop_prompt_style"
"""The prompt's style is a setting of the tokenizer, as its chat template is, so it goes wherever that is saved."""
SHIPPED_KEY = "kernelloop_shipped_weights"
"""Saved likewise: which shipped model a training began with, since a release may replace that under its name."""
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_SETTINGS = ("*config.json", "*token*", "chat_template.*", "vocab.*", "merges.txt")


class LocalModel:
    """A `Generator` that runs in this process. Making one checks the name; weights load only within `generate`."""

    def __init__(self, name: str | Path, device: Device | None = None) -> None:
        self.name, self.device = located(name), device
        self._config = _find_config(self.name)
        self.base: str | None = None
        """The model that an adapter goes on."""
        if self._config.name == ADAPTER:
            if find_spec("peft") is None:
                raise UserError(f"{name} is an adapter, which needs peft: pip install 'kernelloop[train]'")
            self.base = _base_of(self._config)
            try:
                self._base_config = _find_config(self.base)
            except UserError as error:
                raise UserError(f"{name} is an adapter whose base model is missing: {error}") from None
            check_shipped_base(self._config.parent, self.base)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(_identify(self.name, self._config))
        if self.base is not None:
            digest.update(_identify(self.base, self._base_config))
        return digest.hexdigest()

    @cached_property
    def prompt_style(self) -> PromptStyle:
        source = tokenizer_source(self.name, self.base)
        if Path(source).is_dir():
            return saved_style(Path(source))

        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with loading(source), suppress(EntryNotFoundError):
            return saved_style(Path(hf_hub_download(source, TOKENIZER)).parent)
        return "source"

    def generate(self, prompts: Mapping[str, Messages], sampling: Sampling) -> Iterator[dict[str, Completion]]:
        if prompts:
            from kernelloop.policy.decoding import generate

            yield from generate(self.name, self.base, self.device, prompts, sampling)


def located(name: str | Path) -> str:
    """What `transformers` can load."""
    return str(Path(__file__).parent / SHIPPED if name == SHIPPED else name)


def has_tokenizer(name: str) -> bool:
    return (Path(name) / TOKENIZER).is_file()


def tokenizer_source(name: str, base: str | None) -> str:
    """An adapter that has no tokenizer of its own uses its base's."""
    return name if has_tokenizer(name) else base or name


def _tokenizer_setting(folder: Path, key: str) -> Any:
    if not (file := folder / TOKENIZER).is_file():
        return None
    with cannot(f"read {file}", ValueError, AttributeError):
        return json.loads(read_text(file)).get(key)


def saved_style(folder: Path) -> PromptStyle:
    """The style of prompt that the model in `folder` was trained on."""
    style: PromptStyle = _tokenizer_setting(folder, STYLE_KEY) or "source"
    if style not in get_args(PromptStyle):
        raise UserError(f"{folder / TOKENIZER}: this version of kernelloop has no prompt style {str(style)[:40]!r}")
    return style


def set_style(tokenizer: Any, style: PromptStyle) -> None:
    """Have `tokenizer` save the style. The default is not written."""
    tokenizer.init_kwargs.pop(STYLE_KEY, None)
    if style != "source":
        tokenizer.init_kwargs[STYLE_KEY] = style


def shipped_digest(name: str) -> str | None:
    """That of the shipped model's weights, if `name` is that model."""
    if Path(located(name)).resolve() != (folder := Path(located(SHIPPED)).resolve()):
        return None
    return hashlib.sha256(b"".join(path.read_bytes() for path in _files(folder, _WEIGHTS))).hexdigest()[:16]


def check_shipped_base(folder: Path, base: str) -> None:
    """Refuse an adapter or a checkpoint of an earlier shipped model. An adapter would load, and write nonsense."""
    digest = shipped_digest(base) if has_tokenizer(str(folder)) else None
    if digest and _tokenizer_setting(folder, SHIPPED_KEY) != digest:
        raise UserError(
            f"{folder} was trained from an earlier shipped model: finish and export it with the version of kernelloop "
            "that began it"
        )


def loading(name: str) -> AbstractContextManager[None]:
    """Turn any error into one line, since each of a model's file formats fails with errors of its own."""
    return cannot(f"load the model {name}", Exception)


def _find_config(name: str) -> Path:
    folder = Path(name)
    if folder.is_dir():
        config = next((folder / file for file in (ADAPTER, CONFIG) if (folder / file).is_file()), None)
        if config is None:
            raise UserError(f"{name} is not a model: it has neither {CONFIG} nor {ADAPTER}")
        if not _files(folder, _WEIGHTS):
            raise UserError(f"{name} holds no weights")
        return config
    if folder.exists():
        raise UserError(f"{name} is a file: give the folder that holds the model")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or ("/" in name and folder.parent.is_dir()):
        raise UserError(f"no model folder {name}")

    from huggingface_hub import hf_hub_download

    for file in (CONFIG, ADAPTER):
        try:
            return Path(hf_hub_download(name, file))
        except Exception:  # The hub's client has many kinds of error, and they all mean this to the user.
            continue
    raise UserError(f"{name} is neither a folder nor a model that could be fetched from the Hugging Face hub")


def _base_of(config: Path) -> str:
    try:
        base = json.loads(read_text(config))["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError):
        base = None
    if not isinstance(base, str) or not base:
        raise UserError(f"{config} does not name a base model")
    return base


def _identify(name: str, config: Path) -> bytes:
    """A folder by its content, since training overwrites it in place; a hub model by its commit."""
    if not Path(name).is_dir():
        return f"{name}@{config.parent.name}".encode()
    digest = hashlib.sha256()
    for path in _files(config.parent, _WEIGHTS + _SETTINGS):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
