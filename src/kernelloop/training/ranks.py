"""Several ranks as one: the first holds the judge, and the others reach it through the process group."""

from collections.abc import Callable
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from kernelloop.core.errors import UserError
from kernelloop.rewards.adapter import OneRank

T = TypeVar("T")


class Ranks(OneRank):
    """The ranks of a process group. Make it after the trainer's arguments, which start that group."""

    def __init__(self) -> None:
        self.index = PartialState().process_index

    def gather(self, own: list[T]) -> list[T]:
        return list(gather_object(own))

    def on_main(self, work: Callable[[], T]) -> T:
        box: list[Any] = [None]
        if self.index == 0:
            try:
                box[0] = work()
            except UserError as error:
                box[0] = error
        (result,) = broadcast_object_list(box)
        if isinstance(result, UserError):
            raise result
        return result
