"""A server that takes a graph's raw handle may edit the graph, or launch it unseen."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

RAW_HANDLE = "the server took its raw handle, and so may edit it or launch it unseen"

harmless: ContextVar[bool] = ContextVar("moeprof_harmless_handles", default=False)


@contextmanager
def harmless_handles() -> Iterator[None]:
    """For code that is known to do neither, so that its graphs keep their twins."""
    token = harmless.set(True)
    try:
        yield
    finally:
        harmless.reset(token)
