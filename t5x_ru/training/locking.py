"""Keeps a second job out of a run folder."""

import contextlib
import logging
import threading
import time
import uuid
from pathlib import Path
from typing import Protocol

import filelock

from t5x_ru.buckets import in_bucket
from t5x_ru.errors import UserError

log = logging.getLogger(__name__)

_LEASE_SECONDS = 45.0


class Lock(Protocol):
    def acquire(self) -> bool:
        """False if another job holds it."""

    def confirm(self) -> None:
        """Raises if it is no longer ours."""

    def release(self) -> None: ...


def lock_at(path: Path) -> Lock:
    return _Lease(path) if in_bucket(path) else _FileLock(path)


class _FileLock:
    """The system frees it the moment its holder dies."""

    def __init__(self, path: Path) -> None:
        self._lock = filelock.FileLock(path, blocking=False)

    def acquire(self) -> bool:
        with contextlib.suppress(filelock.Timeout):
            self._lock.acquire()
        return self._lock.is_locked

    def confirm(self) -> None:
        pass

    def release(self) -> None:
        self._lock.release(force=True)


class _Lease:
    """An object that its holder keeps rewriting. One that stands still is free, so no clocks need agree."""

    def __init__(self, path: Path) -> None:
        self._path, self._owner = path, uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> bool:
        if seen := self._read():
            log.info("%s is there; watching for %d seconds whether it is in use.", self._path, _LEASE_SECONDS)
            for _ in range(30):
                time.sleep(_LEASE_SECONDS / 30)
                if (now := self._read()) and now != seen:
                    return False
        self._write()
        time.sleep(_LEASE_SECONDS / 30)  # of two that start together, the later write stands
        if ours := self._is_ours():
            self._renewer.start()
        return ours

    def confirm(self) -> None:
        if not self._is_ours():
            raise UserError(f"Another job has taken over {self._path.parent}, so this one stops; leave one.")

    def release(self) -> None:
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
            if self._is_ours():
                self._path.unlink()

    def _renew(self) -> None:
        while not self._released.wait(_LEASE_SECONDS / 5):
            with contextlib.suppress(
                Exception
            ):  # whatever the network does, the next renewal may get through
                if self._is_ours():
                    self._write()

    def _is_ours(self) -> bool:
        return self._read().startswith(self._owner)

    def _read(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._path.read_bytes().decode()
        return ""

    def _write(self) -> None:
        self._path.write_bytes(f"{self._owner} {time.time()}".encode())
