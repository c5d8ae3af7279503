"""The loop of search, with proposers and a judge that need no process."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from kernelloop import Task, UserError, Verdict
from kernelloop.core.config import validate
from kernelloop.data.config import Teacher
from kernelloop.inference import Budget
from kernelloop.policy import Completion, ModelSpec, Sampling, format_reply
from kernelloop.policy.remote import Unanswered
from kernelloop.search import Candidate, MemoryArchive, ModelProposer, mend_each, ranked, refine_best, search

FIRST, SECOND = Task("first", "1"), Task("second", "2")
PROMPTS = {task: [{"role": "user", "content": task.name}] for task in (FIRST, SECOND)}


class ByText:
    """A judge for answers that state their own speedup, or their status."""

    def __init__(self):
        self.asked = []

    def judge_many(self, pairs):
        for task, code in pairs:
            self.asked.append((task, code))
            word = code.split()[-1]
            found = {"status": "correct", "speedup": int(word)} if word.isdigit() else {"status": word}
            yield Verdict(engine="replay", **found)


class Model:
    def __init__(self, answer):
        self.answer, self.asked = answer, []

    def generate(self, prompts, sampling):
        for key, messages in prompts.items():
            self.asked.append(messages)
            text = format_reply("why", f"class ModelNew: ... # {self.answer(messages)}")
            yield {key: Completion(text=text, finish="stop", prompt_tokens=4, tokens=6)}


class Climber:
    """A proposer that is no model: it offers the best speedup so far, plus one."""

    def propose(self, round, archive):
        best = max((verdict.speedup or 0 for _, verdict in archive.scored()), default=0)
        yield [Candidate(FIRST, "climber", 0, round, "", f"# {int(best) + 1}")]


def test_proposers_of_any_kind_build_on_each_others_best():
    model, archive = Model(lambda _: 5), MemoryArchive(ByText())
    asking = ModelProposer(model, "m", {FIRST: PROMPTS[FIRST]}, Sampling(), refine_best(1))
    search([Climber(), asking], archive, 3)
    assert [(best.author, verdict.speedup) for best, verdict in ranked(archive.scored())] == [
        ("climber", 7),
        ("climber", 6),
        ("m", 5),
        ("climber", 1),
    ]
    assert "# 6" in model.asked[2][1]["content"]


def test_each_task_hears_only_of_its_own_answers_and_nothing_is_asked_or_judged_twice():
    model, judge = Model(lambda messages: len(messages[0]["content"])), ByText()
    archive = MemoryArchive(judge)
    for _ in range(2):
        search([ModelProposer(model, "m", PROMPTS, Sampling(samples=2), refine_best(2))], archive, 2)
    told = [(messages[0]["content"], messages[1]["content"].split()[-2]) for messages in model.asked if messages[1:]]
    assert told == [("first", "5"), ("second", "6")]
    assert (len(model.asked), len(judge.asked)) == (8, 2)


def test_a_conversation_grows_until_its_answer_passes():
    model, archive = Model(lambda messages: 1 if len(messages) == 5 else "wrong"), MemoryArchive(ByText())
    search([ModelProposer(model, "m", PROMPTS, Sampling(), mend_each({FIRST}))], archive, 5)
    assert [(messages[0]["content"], len(messages)) for messages in model.asked] == [
        ("first", 1),
        ("second", 1),
        ("first", 3),
        ("first", 5),
    ]


@pytest.mark.parametrize("refine", [refine_best(1), mend_each({FIRST})])
def test_a_failure_of_the_judge_is_tried_again_and_never_fed_back(refine):
    model, judge = Model(lambda _: "judge_error"), ByText()
    search([ModelProposer(model, "m", {FIRST: PROMPTS[FIRST]}, Sampling(), refine)], MemoryArchive(judge), 2)
    assert len(judge.asked) == 2 and {len(messages) for messages in model.asked} == {1}


def test_any_back_end_stops_at_the_token_budget(capsys):
    model = Model(lambda _: 1)
    proposer = ModelProposer(model, "m", PROMPTS, Sampling(samples=3), refine_best(1), token_budget=25)
    search([proposer], MemoryArchive(ByText()), 1)
    assert len(model.asked) == 3 and "token_budget ran out with 3 replies to go" in capsys.readouterr().err


def test_a_server_that_fails_in_a_later_round_loses_no_answer():
    def answer(messages):
        if len(model.asked) > 1:
            raise Unanswered("no reply")
        return 2

    model, archive = Model(answer), MemoryArchive(ByText())
    proposer = ModelProposer(model, "m", {FIRST: PROMPTS[FIRST]}, Sampling(), refine_best(1))
    search([proposer], archive, 2)
    assert [verdict.speedup for _, verdict in archive.scored()] == [2]
    with pytest.raises(Unanswered):
        search([proposer], MemoryArchive(ByText()), 1)


def test_teachers_and_write_share_the_sampling_settings_and_the_back_ends():
    assert Budget(temperature=0).effective_temperature == 0  # Its later rounds differ by their feedback.
    for kind, given in (Sampling, {}), (Budget, {}), (Teacher, {"model": "m"}):
        with pytest.raises(UserError, match="max_new_tokens"):
            validate(kind, given | {"max_new_tokens": 0}, "settings")
    with pytest.raises(UserError, match="all samples are the same"):
        validate(Teacher, {"model": "m", "temperature": 0}, "settings")
    for kind in ModelSpec, Teacher:
        with pytest.raises(UserError, match="does not go with a server"):
            validate(kind, {"model": "m", "url": "http://localhost:1", "vllm": True}, "settings")


def test_chores_are_done_only_while_verdicts_are_awaited():
    awaited, correct, done = Future(), Verdict(status="correct", engine="replay"), []
    chores = iter([lambda: 1 / 0, lambda: awaited.set_result(correct), lambda: done.append(1)])
    archive = MemoryArchive(SimpleNamespace(submit=lambda *_: awaited), chores)
    search([Climber()], archive, 1)
    assert [verdict for _, verdict in archive.scored()] == [correct] and not done and next(chores)
