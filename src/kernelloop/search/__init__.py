"""The loop of propose, judge and refine, for the writer and for models. It does not import torch."""

from kernelloop.search.archive import MemoryArchive, ranked
from kernelloop.search.disk import DiskArchive
from kernelloop.search.loop import search
from kernelloop.search.proposers import ModelProposer, mend_each, refine_best
from kernelloop.search.types import Archive, Candidate, Proposer
from kernelloop.search.writer import Tuned, WriterProposer, tune

__all__ = [
    "Archive",
    "Candidate",
    "DiskArchive",
    "MemoryArchive",
    "ModelProposer",
    "Proposer",
    "Tuned",
    "WriterProposer",
    "mend_each",
    "ranked",
    "refine_best",
    "search",
    "tune",
]
