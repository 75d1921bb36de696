"""Keeping a second run from an output that is being written."""

import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from objdet.errors import ObjdetError


def lock_output(output: Path) -> AbstractContextManager[object]:
    """Take the lock or refuse at once. Leaving the context releases it."""
    busy = f"another run is writing to {output}"
    lock: FileLock | SoftFileLock
    if _has_flock(output.parent):
        lock = FileLock(output.with_name(f".{output.name}.lock"))
    else:
        # It holds a process id, which shows a dead run only on that run's own machine.
        marker = output.with_name(f".{output.name}.pid")
        lock = SoftFileLock(marker)
        busy += f"; if that run was killed on another machine, delete {marker}"
    try:
        # A short wait, since the first try may only clear away a dead run's marker.
        return lock.acquire(timeout=0.1, poll_interval=0.01)
    except Timeout:
        raise ObjdetError(busy) from None


def _has_flock(folder: Path) -> bool:
    """Lustre, NFS without its lock daemon and many FUSE mounts lack it, each with its own errno."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".objdet-") as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
