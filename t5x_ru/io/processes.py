"""What every pool of worker processes needs."""

import os
import signal
import threading
import time


def start_worker_process(parent: int) -> None:
    """Leaves signals to the parent, which ends its workers in order. If that is killed, so is this."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
