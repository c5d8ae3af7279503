"""An endless stream of fresh, rule-generated pairs. They are unjudged, and keep clear of what curation held out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from kernelloop.core.errors import UserError
from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.folder import Folder, curated_rows
from kernelloop.data.records import Evaluated
from kernelloop.data.synthesis import SynthesisConfig, fresh_pairs
from kernelloop.graph.hashing import keys_of
from kernelloop.graph.listing import trace_of
from kernelloop.policy import Messages, build_prompt, format_reply
from kernelloop.policy.prompt import graph_prompt
from kernelloop.sandbox import Judge
from kernelloop.sandbox.types import Policy
from kernelloop.search.writer import compiler_digest
from kernelloop.tasks import Task

BLOCK = 1 << 24
"""Draws between the starts of two blocks, far more than one takes."""
PATIENCE = 1000


class StreamPair(NamedTuple):
    """A pair as training reads it, and as the judge does."""

    prompt: Messages
    reply: str
    task: Task
    answer: str


@dataclass(frozen=True)
class PairStream:
    """Numbered blocks of pairs. A block follows from its number, so any process can draw any of them."""

    config: SynthesisConfig
    held_out: frozenset[str]
    """The graphs of evaluation tasks, by `GraphKeys.matching`."""
    policy: Policy
    target: str

    @classmethod
    def beside(cls, curation: CurateConfig, config: SynthesisConfig, path: Path, judge: Judge) -> Self:
        """The stream that leaves out the graphs which the curation in `path` left out."""
        held_out = {graph for row in Folder(path).rows(records.EVALUATION, Evaluated) for graph in row.graphs}
        if curation.exclude and not held_out:
            raise UserError(f"{path} has lost {records.EVALUATION}, which says what pre-training must leave out")
        if curation.dedupe != "imported":
            graphs = (row.stored_graph() for row in curated_rows(path) if row.split == "test")
            held_out |= {keys_of(graph).matching[0] for graph in graphs if graph}
        return cls(config, frozenset(held_out), judge.settings.policy or "library", judge.target)

    @property
    def identity(self) -> str:
        """Text that changes with the settings and with what is left out."""
        left_out = hashlib.sha256(" ".join(sorted(self.held_out)).encode()).hexdigest()
        return f"{self.config.model_dump_json(exclude_defaults=True)} {left_out} {self.policy}"

    @property
    def origin(self) -> str:
        """Text that also changes with the GPU that prompts name, and with the compiler."""
        return f"{self.identity} {self.target} {compiler_digest()}"

    def block(self, number: int) -> Iterator[StreamPair]:
        """It never ends: take as many as you need."""
        return (pair for _, pair in self.draws(number * BLOCK))

    def draws(self, start: int) -> Iterator[tuple[int, StreamPair]]:
        """The pairs from this draw on, each with the index of its draw."""
        skipped = 0
        for pair in fresh_pairs(self.config, start=start):
            keys = keys_of(pair.graph)
            if keys.operators > 1 and not self.held_out.isdisjoint(keys.matching):
                if (skipped := skipped + 1) == PATIENCE:
                    raise UserError("nearly every task drawn has the graph of an evaluation task: widen ops or length")
                continue
            skipped = 0
            if self.config.prompt_style == "graph":
                prompt = graph_prompt(pair.graph, policy=self.policy, target=self.target)
            else:
                prompt = build_prompt(pair.task, trace_of(pair.graph), policy=self.policy, target=self.target)
            yield pair.index, StreamPair(prompt, format_reply(pair.reasoning, pair.answer), pair.task, pair.answer)
