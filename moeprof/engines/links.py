"""A trace that is written elsewhere shows in the output folder as a link, and ends as a copy."""

import glob
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from moeprof.core.trace_format import part_name


def link_into(folder: Path, trace: Path, world_size: int | None = None) -> Path | None:
    """Returns the link, or None if none is needed. Give `world_size` for the trace of a rank."""
    trace = trace.resolve()
    if not trace.is_file() or trace.is_relative_to(folder.resolve()):
        return None
    for link in _places(folder, trace, world_size):
        with suppress(FileExistsError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(trace)
            return link
    raise AssertionError("unreachable")


def _places(folder: Path, trace: Path, world_size: int | None) -> Iterator[Path]:
    """Ranks are of one run only within a folder, so theirs can't depend on which names are free."""
    if world_size is None:
        yield folder / trace.name
        yield from (folder / str(n) / trace.name for n in itertools.count(2))
    else:
        # The port is the same for ranks that each write in a folder of their own.
        shared = os.environ.get("MASTER_PORT") or trace.parent
        digest = hashlib.blake2s(os.fsencode(shared), digest_size=3).hexdigest()
        folder /= f"{world_size}-ranks-{digest}"
        yield folder / trace.name
        yield from (folder / f"{n}-{trace.name}" for n in itertools.count(2))


def replace_with_copy(link: Path) -> None:
    """Copy the trace, with the parts that it has rotated out, over the link to it."""
    trace = link.resolve()
    for part in trace.parent.glob(part_name(glob.escape(trace.stem), "*", "*")):
        shutil.copyfile(part, link.with_name(part.name))
    shutil.copyfile(trace, copy := link.with_name(f".{link.name}"))
    copy.replace(link)
