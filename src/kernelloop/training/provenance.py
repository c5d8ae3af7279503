"""What made a run, beyond its settings: the judge, the reward's source, the libraries and the commit."""

import ast
import difflib
import inspect
import json
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import Field

from kernelloop.core.files import read_text
from kernelloop.core.record import Record
from kernelloop.core.resume import Change, changes
from kernelloop.core.syntax import parse
from kernelloop.rewards import PRESETS, RewardConfig
from kernelloop.sandbox import Judge

JUDGE_RULES = ("protocol", "policy", "baseline", "narrow_products")
"""Under other values of these, the same answer earns another reward."""
JUDGE_CIRCUMSTANCES = ("gpu", "engine", "timeout", "sanitize", "extra_shapes")
PACKAGES = ("kernelloop", "torch", "triton", "transformers", "trl", "accelerate", "peft", "vllm")


class Provenance(Record):
    """One start of a run. The judge's keys are its settings as it resolved them, and `gpu`."""

    versions: dict[str, str] = Field(default_factory=dict)
    commit: str | None = None
    judge: dict[str, Any] | None = None
    reward_source: str | None = None
    own_reward: bool = False

    @classmethod
    def now(cls, judge: Judge | None = None, reward: RewardConfig | None = None) -> "Provenance":
        return cls(
            versions=_versions(),
            commit=_commit(),
            judge=judge.settings.model_dump(mode="json") | {"gpu": judge.gpu} if judge else None,
            reward_source=_source(reward.preset) if reward else None,
            own_reward=reward is not None and reward.preset not in PRESETS,
        )

    @property
    def reward_code(self) -> list[str]:
        """The lines of the user's own reward, without comments and layout."""
        return ast.unparse(parse(self.reward_source or "")).splitlines() if self.own_reward else []

    def breaks(self, earlier: "Provenance") -> list[str]:
        """How the rewards from here on would differ in kind from the earlier ones."""
        if self.reward_source is None:
            return []
        found = list(map(str, self._judge_changes(earlier, JUDGE_RULES)))
        if self.own_reward and earlier.own_reward and (edit := _edit(earlier.reward_code, self.reward_code)):
            found.append(f"the reward function was edited: {edit}")
        return found

    def drifts(self, earlier: "Provenance") -> list[str]:
        """What else has changed that may move the figures."""
        found = list(map(str, self._judge_changes(earlier, JUDGE_CIRCUMSTANCES)))
        if earlier.versions:
            was, now = (side.versions | {"commit": side.commit} for side in (earlier, self))
            found += map(str, changes(was, now))
        return found

    def _judge_changes(self, earlier: "Provenance", keys: tuple[str, ...]) -> Iterator[Change]:
        if earlier.judge and self.judge:
            was, now = ({"judge": {key: side.get(key) for key in keys}} for side in (earlier.judge, self.judge))
            yield from changes(was, now)


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _commit() -> str | None:
    """Of the checkout that this code runs from, or of the one that pip installed it from."""
    root = Path(__file__).parents[3]
    with suppress(OSError, subprocess.SubprocessError, metadata.PackageNotFoundError, LookupError):
        if Path(__file__).parents[2].name == "src" and (root / ".git").exists():
            command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
        origin = json.loads(metadata.distribution("kernelloop").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])[:12]
    return None


def _source(preset: str) -> str:
    """A preset's function, or the whole file of the user's own."""
    if preset in PRESETS:
        return inspect.getsource(PRESETS[preset])
    place = preset.rpartition(":")[0]
    if not place.endswith(".py"):
        place = getattr(find_spec(place), "origin", None) or ""
    return read_text(place) if place.endswith(".py") else ""


def _edit(old: list[str], new: list[str]) -> str:
    """The first lines that differ."""
    lines = [line for line in difflib.ndiff(old, new) if line.startswith(("- ", "+ "))]
    return " ".join(f"`{line[0]} {line[2:].strip()[:120]}`" for line in lines[:4])
