"""Where a run's data comes from, and a judge that starts only if some stage needs it."""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path

from kernelloop.core.errors import cannot
from kernelloop.data import CurateConfig, curate
from kernelloop.data.stages import STAGES, check_folder
from kernelloop.sandbox import Judge, Settings


class LazyJudge(ExitStack):
    """A judge that starts on first use. Call it for the judge, which lasts until the `with` block ends."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self._judge: Judge | None = None

    def __call__(self) -> Judge:
        if self._judge is None:
            self._judge = self.enter_context(Judge(self.settings))
        return self._judge


def curated(config: CurateConfig, judge: LazyJudge, folder: Path, name: str) -> Path:
    """The file `name` of a curation, which runs only if that file is missing. Of several ranks, one does the work."""
    check_folder(config, folder, STAGES)
    with cannot(f"write {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    with lock:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            curate(config, judge(), folder)
    return folder / name
