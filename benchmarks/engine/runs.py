"""What the benchmarks that start real servers have in common."""

import argparse
import traceback
from contextlib import contextmanager
from datetime import datetime, timezone

import moeprof


@contextmanager
def surviving():
    """A start takes minutes, so the other parts still get their turn if one fails."""
    try:
        yield
    except Exception:
        traceback.print_exc()


def load_between(folder, began_unix_s, ended_unix_s):
    since, until = (datetime.fromtimestamp(s, timezone.utc) for s in (began_unix_s, ended_unix_s))
    return moeprof.load(folder, since=since, until=until)


def options(parts, rounds):
    """A parent for a benchmark's parser. `parts` are those that can be left out."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--servers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--skip", nargs="*", default=(), choices=parts)
    parser.add_argument("--summarise-only", action="store_true")
    parser.add_argument("--no-summary", action="store_true")
    return parser
