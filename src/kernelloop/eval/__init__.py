"""Scores models or ready answers with the judge, and writes the report. Importing this does not import torch."""

from kernelloop.eval.answers import Answers, read_answers
from kernelloop.eval.evaluation import evaluate
from kernelloop.eval.metrics import Score, pass_at_k, score
from kernelloop.eval.report import write_report
from kernelloop.eval.summary import summary_lines
from kernelloop.eval.types import Evaluation, Sample
from kernelloop.policy import Sampling

__all__ = [
    "Answers",
    "Evaluation",
    "Sample",
    "Sampling",
    "Score",
    "evaluate",
    "pass_at_k",
    "read_answers",
    "score",
    "summary_lines",
    "write_report",
]
