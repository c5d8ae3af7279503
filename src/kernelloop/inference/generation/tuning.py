"""The search for a model's fastest schedule, and where its result is kept."""

import hashlib
from collections.abc import Callable

from pydantic import TypeAdapter

from kernelloop.compiler.decoder import LoopSchedule
from kernelloop.core.progress import track
from kernelloop.sandbox.runtime.disk_cache import DiskCache, default_folder

VERSION = 1
FOLDER_BYTES = 16 << 20
NOISE = 0.005
"""A neighbour must be faster by more than this share."""
SCHEDULE = TypeAdapter(LoopSchedule)


def climb(
    first: LoopSchedule,
    rate: Callable[[LoopSchedule], float],
    rounds: int,
    prepare: Callable[[list[LoopSchedule]], object] | None = None,
) -> tuple[LoopSchedule, dict[LoopSchedule, float]]:
    """Moves to the fastest neighbour until none is faster. Returns where it stopped, and every rate that it took."""
    best, rates = first, {first: rate(first)}
    for number in range(1, rounds + 1):
        untried = [other for other in best.neighbours() if other not in rates]
        if prepare:
            prepare(untried)
        for other in track(untried, f"Tuning, round {number}", len(untried)):
            rates[other] = rate(other)
        fastest = max(rates, key=rates.__getitem__)
        if rates[fastest] <= rates[best] * (1 + NOISE):
            break
        best = fastest
    return best, rates


class SavedSchedule:
    """The place in the user's cache of the schedule that was found for one model, load and GPU."""

    def __init__(self, *situation: object) -> None:
        self._key = hashlib.sha256(repr(situation).encode()).hexdigest()
        self._cache = DiskCache(default_folder() / f"schedules-v{VERSION}", FOLDER_BYTES)

    def read(self) -> LoopSchedule | None:
        stored = self._cache.get(self._key)
        return SCHEDULE.validate_json(stored) if stored else None

    def write(self, schedule: LoopSchedule) -> None:
        self._cache.put(self._key, SCHEDULE.dump_json(schedule))
