"""One short line for whatever stopped a download."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses

from objdet.errors import DownloadError, ObjdetError, UnreachableError, first_line

TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_HTTP_LIBRARIES = ("http", "requests", "urllib3")


@contextmanager
def explaining_failure(subject: str, advice: str) -> Iterator[None]:
    """Raise any failure as a `DownloadError`: the HTTP libraries' errors have no common base."""
    try:
        yield
    except Exception as error:
        kind, cause = _diagnose(error)
        raise kind(f"could not download {subject} ({cause}). {advice}") from error


def http_status(error: BaseException) -> int | None:
    answers = (getattr(cause, "response", None) for cause in _causes(error))
    return next((answer.status_code for answer in answers if answer is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _diagnose(error: Exception) -> tuple[type[DownloadError], str]:
    if isinstance(error, ObjdetError):
        return DownloadError, str(error)
    if (status := http_status(error)) and status >= 400:
        # A firewall answers 403. The Hub answers 401 for a repository that it does not show.
        kind = UnreachableError if status in (403, *TRANSIENT_STATUSES) else DownloadError
        hint = ": it does not exist, or needs HF_TOKEN" if status == 401 else ""
        return kind, f"HTTP {status} {responses.get(status, 'Error')}{hint}"
    *_, root = _causes(error)
    if isinstance(root, OSError) and (root.filename or root.errno == errno.ENOSPC):
        return DownloadError, f"cannot write the cache, which OBJDET_CACHE and HF_HOME move: {root}"
    names = {type(cause).__name__ for cause in _causes(error)}
    if "OfflineModeIsEnabled" in names:
        return UnreachableError, "it is not cached, and HF_HUB_OFFLINE is set"
    if names & {"ChunkedEncodingError", "RemoteProtocolError"}:
        return UnreachableError, "the connection was cut before the end of the file"
    if any(type(cause).__module__.startswith(_HTTP_LIBRARIES) for cause in _causes(error)):
        # requests wraps the system's short message in two long ones.
        while not getattr(root, "errno", None) and (deeper := root.__cause__ or root.__context__):
            root = deeper
        return UnreachableError, f"the connection failed: {first_line(root)}"
    return DownloadError, first_line(root)
