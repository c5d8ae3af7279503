"""The lifetime of processes that `multiprocessing` starts."""

import os
import threading
from multiprocessing import parent_process


def end_with_parent() -> None:
    """Exit once this process's parent has. After a kill, a pool's worker would wait on its queues for ever."""

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
