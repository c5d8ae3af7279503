"""A renamed copy must be the pair that the judge would have seen under those names."""

from itertools import islice

import pytest

from kernelloop import Task
from kernelloop.data.synthesis import SynthesisConfig, synthesise
from kernelloop.data.synthesis.samples import write_samples
from kernelloop.policy import build_prompt, extract, format_reply
from kernelloop.sft import SftConfig, train_sft
from kernelloop.sft.renaming import renamed
from kernelloop.sft.samples import TrainingPair
from kernelloop.sft.trainer import with_lengths


def prompt_for(task, judge):
    return build_prompt(task, judge.trace(task), policy="library", target=judge.target)


def test_copies_have_their_own_trace_and_pass_the_judge(judge):
    config = SynthesisConfig(tasks=11, test_tasks=1, families=("linear", "conv", "norm"), length=(3, 4))
    samples = []
    for row in synthesise(config):
        written = write_samples(config, row.model_copy(update={"trace": judge.trace(row.task)}))[0]
        samples.append(TrainingPair(prompt_for(row.task, judge), format_reply(written.reasoning, written.answer)))
    copies = next(renamed(samples, seed=0))
    assert copies == next(renamed(samples, seed=0))
    assert sum(copy.reply != sample.reply for copy, sample in zip(copies, samples, strict=True)) >= 8
    tasks = [Task("copy", copy.prompt[0]["content"].split("```")[1].removeprefix("python\n")) for copy in copies]
    assert [prompt_for(task, judge) for task in tasks] == [copy.prompt for copy in copies]
    verdicts = judge.judge_many((task, extract(copy.reply).code) for task, copy in zip(tasks, copies, strict=True))
    assert [verdict.message for verdict in verdicts if not verdict.correct] == []


@pytest.mark.parametrize(
    ("base", "line"),
    [
        ("nn.Module", "self.gain = getattr(self, 'gain', 1)"),
        ("nn.Module", "print(self.gain)"),
        ("nn.Module", "self.training = False"),
        ("nn.Linear", "self.weight = None"),
        ("nn.Module", "self.gain = 'é'"),
        ("nn.Module", "self.gain = ("),
    ],
)
def test_a_name_that_may_mean_something_elsewhere_stays(base, line):
    code = f"class Model({base}):\n    def __init__(self):\n        {line}\n"
    sample = TrainingPair(
        [{"role": "user", "content": f"```python\n{code}```"}], format_reply("", code.replace("Model", "ModelNew"))
    )
    assert list(islice(renamed([sample], seed=0), 20)) == [[sample]] * 20


def test_a_sampler_gets_the_lengths_as_a_list_and_not_row_by_row():
    dataset = with_lengths([{"input_ids": [7] * length} for length in (3, 1, 2)], "length")
    assert type(dataset["length"]) is list and dataset["length"] == [3, 1, 2]
    assert [row["input_ids"].tolist() for row in dataset.__getitems__([2, 1])] == [[7, 7], [7]]


@pytest.mark.parametrize("strategy", ["batch_rebalance", "group_by_length"])
def test_sft_trains_on_the_copies_too(undecided, samples, tmp_path, strategy):
    config = SftConfig(max_steps=1, renamed_copies=2, train_sampling_strategy=strategy)
    assert train_sft(config, str(undecided), samples, tmp_path, "cpu").rows == 12
