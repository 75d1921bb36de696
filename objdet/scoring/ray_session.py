"""Starting or joining Ray, without the network traffic that it makes by default."""

import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import Mock, patch
from urllib.parse import urlsplit

from objdet.errors import ObjdetError, import_extra

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_CONNECT_SECONDS = 10
_TESTED_RAY = "2.61"


def import_ray() -> Any:
    import_extra("ray.data", "ray", "scoring on Ray")
    return import_extra("ray", "ray", "scoring on Ray")


@contextmanager
def ray_session(address: str | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or start a local Ray that talks to no other machine.

    A Ray that this process has already started or joined is used as it is, and left running.
    Otherwise, the settings that Ray needs in this process last until the block ends.
    """
    ray = import_ray()
    if ray.is_initialized():
        yield
        return
    host = "localhost" if address is None else _reachable_host(address)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        stack.enter_context(warnings.catch_warnings())
        # Ray Data warns of its own use of settings that it has deprecated.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"ray\.data\.")
        if host in ("localhost", "127.0.0.1", "::1"):
            # Despite its name, on every system this keeps Ray's ports on the loopback interface,
            # and stops it from asking for a route to a public address to learn its own.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            _override(stack, "ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        logger, on_sigterm = logging.getLogger("ray.data"), signal.getsignal(signal.SIGTERM)
        stack.callback(logger.setLevel, logger.level)
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, on_sigterm)
        stack.callback(ray.shutdown)
        try:
            if address is None:
                _start_local(ray)
            else:
                ray.init(address=address, **_QUIET)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise ObjdetError(f"cannot use Ray at {address or host}: {error}") from error
        logger.setLevel(logging.ERROR)
        yield


def _start_local(ray: Any) -> None:
    # With the dashboard and usage statistics both off, Ray still starts an API server whose only
    # work is to ask the clouds' metadata addresses where it runs. No option stops that.
    with ExitStack() as stack:
        _override(stack, "ray._private.node.Node.start_api_server", Mock())
        # Describing a TPU would ask a metadata address too.
        ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, **_QUIET)


def _override(stack: ExitStack, private_name: str, value: object) -> None:
    """Should Ray rename what keeps it quiet, nothing is started."""
    try:
        stack.enter_context(patch(private_name, value))
    except (AttributeError, ImportError) as error:
        raise ObjdetError(
            f"objdet cannot keep Ray {import_ray().__version__} from contacting other machines, "
            f"as it has no {private_name}. Ray {_TESTED_RAY} works: pip install "
            f'"ray[data]=={_TESTED_RAY}.*". Or call ray.init() yourself first'
        ) from error


def _reachable_host(address: str) -> str | None:
    """The address's host, if it answers: Ray would retry a wrong address for minutes."""
    if address == "auto":
        return None
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not (parts.hostname and parts.port):
            raise ValueError("give the head node's HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ObjdetError(f"cannot use Ray at {address}: {error}") from error
    return parts.hostname
