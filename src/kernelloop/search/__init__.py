"""The loop of propose, judge and refine, for `write` and for curation's teachers. It does not import torch."""

from kernelloop.search.archive import MemoryArchive, ranked
from kernelloop.search.loop import search
from kernelloop.search.proposers import ModelProposer, mend_each, refine_best
from kernelloop.search.types import Archive, Candidate, Proposer

__all__ = [
    "Archive",
    "Candidate",
    "MemoryArchive",
    "ModelProposer",
    "Proposer",
    "mend_each",
    "ranked",
    "refine_best",
    "search",
]
