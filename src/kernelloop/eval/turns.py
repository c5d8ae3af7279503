"""The turns after the first, in which a model hears the judge's feedback and answers again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelloop.core.errors import UserError
from kernelloop.core.journal import Journal
from kernelloop.eval.saved import generate_once, judge_once
from kernelloop.eval.types import Turn
from kernelloop.policy import Completion, Generator, Messages, Sampling, extract
from kernelloop.policy.feedback import follow_up, noting_cut_off, worth_another_turn
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task

MAX_TURNS = 100


@dataclass(eq=False)
class Conversation:
    """One sample of one model, with its turns so far."""

    model: str
    task: Task
    sample: int
    prompt: Messages
    turns: list[Turn]

    def history(self) -> Messages:
        """What follows the task's prompt in the next turn."""
        last = self.turns[-1]
        return last.history + follow_up(last.answer, last.verdict)


def check_turns(turns: int) -> None:
    if not 1 <= turns <= MAX_TURNS:
        raise UserError(f"turns: expected a number from 1 to {MAX_TURNS}")


def converse(
    conversations: Sequence[Conversation],
    models: Mapping[str, Generator],
    turns: int,
    sampling: Sampling,
    judge: Judge,
    replies: Journal,
    verdicts: Journal,
) -> None:
    """Take each conversation from its first turn to at most `turns`. Within a turn, all generation comes first."""
    for turn in range(1, turns):
        going = [
            each for each in conversations if len(each.turns) == turn and worth_another_turn(each.turns[-1].verdict)
        ]
        said: dict[Conversation, tuple[Messages, Completion]] = {}
        for name, model in models.items():
            said |= _replies([each for each in going if each.model == name], model, turn, sampling, replies)
        answers = [(each.task, extract(reply.text, thinking=reply.thinking).code) for each, (_, reply) in said.items()]
        judged = judge_once(verdicts, judge, answers)
        for (each, (history, reply)), (_, answer), verdict in zip(said.items(), answers, judged, strict=True):
            noted = noting_cut_off(verdict, reply.finish == "length")
            each.turns.append(Turn(history=history, reply=reply, answer=answer, verdict=noted))


def _replies(
    conversations: Sequence[Conversation], model: Generator, turn: int, sampling: Sampling, journal: Journal
) -> dict[Conversation, tuple[Messages, Completion]]:
    """Each one's next reply, with the history that it saw.

    The oldest turns leave a history that fills the context. A conversation ends if not even its last turn fits.
    """
    found, histories = {}, {each: each.history() for each in conversations}
    while histories:
        asked = {(each.task.name, each.sample): each.prompt + history for each, history in histories.items()}
        given = generate_once(journal, conversations[0].model, model, asked, sampling, turn)
        for each, history in list(histories.items()):
            del histories[each]
            if (reply := given[each.task.name, each.sample]).finish != "prompt_too_long":
                found[each] = history, reply
            elif history[2:]:
                histories[each] = history[2:]
    return found
