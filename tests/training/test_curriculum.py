import json
import random
from collections import Counter

import pytest

from kernelloop import Task, UserError
from kernelloop.rewards.groups import Rollout
from kernelloop.rl import GrpoConfig
from kernelloop.rl.curriculum import Curriculum, CurriculumSampler
from kernelloop.sandbox import Status, Verdict


def group(*statuses):
    rewards = {Status.CORRECT: 1.0, Status.WRONG: 0.0}
    return [Rollout("", "", 0, Verdict(status=status, engine="replay"), rewards.get(status)) for status in statuses]


def test_levels_follow_the_operators_or_the_named_groups():
    tasks = [Task(str(number), "", name) for number, name in enumerate("bbacacdd")]
    assert Curriculum(levels=4).levels_of(tasks, [9, 1, 1, 1, 1, 2, 3, 40]) == [2, 0, 0, 0, 0, 1, 1, 2]
    assert Curriculum(groups=["c", "a"]).levels_of(tasks, [1] * 8) == [2, 2, 1, 0, 1, 0, 2, 2]
    with pytest.raises(UserError, match="no task is in the group 'e'; they are in a, b, c, d"):
        Curriculum(groups=["e"]).levels_of(tasks, [1] * 8)
    with pytest.raises(ValueError, match="needs sampler: curriculum"):
        GrpoConfig(curriculum={"levels": 3})


def test_it_moves_on_when_the_level_is_passed_and_not_before():
    levels = [task % 3 for task in range(90)]
    sampler, rng, drawn = CurriculumSampler(Curriculum(window=16), levels, seed=0), random.Random(0), []
    for step in range(60):
        chances = (0.1 if step < 20 else 0.95), 0.1, 0.1
        drawn.append(sampler.draw(4, step))
        for task in drawn[-1]:
            passes = [rng.random() < chances[levels[task]] for _ in range(8)]
            sampler.update(task, group(*(Status.CORRECT if passed else Status.WRONG for passed in passes)))
        sampler.state = json.loads(json.dumps(sampler.state))
    early, late = (Counter(levels[task] for batch in part for task in batch) for part in (drawn[:21], drawn[25:]))
    assert set(early) == {0} and set(late) == {0, 1} and 0.15 < late[0] / late.total() < 0.35
    assert all(len(set(batch)) == 4 for batch in drawn)


def test_unjudged_groups_do_not_count_and_patience_ends_a_level():
    sampler = CurriculumSampler(Curriculum(window=1, patience=2), [0, 1, 2], seed=0)
    assert sampler.draw(2, step=0) == [0, 1]  # Too few are open, so the next level fills the batch.
    for status in (Status.JUDGE_ERROR, Status.JUDGE_ERROR, Status.WRONG):
        sampler.update(0, group(status))
    sampler.update(1, group(Status.CORRECT))
    assert sampler.state["level"] == 0
    sampler.update(0, group(Status.WRONG))
    assert sampler.state["level"] == 1
