"""Which tracks belong together, and which ranks are missing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moeprof.analysis.ranks.lockstep import keep_in_step
from moeprof.core.profile import Profile, Track

#: A larger world is a damaged header, and its ranks aren't listed.
MAX_WORLD_SIZE = 1 << 16


@dataclass(frozen=True, eq=False)
class Replica:
    """Ranks that share their steps: one replica, or several that keep in step."""

    number: int
    #: In order of rank.
    tracks: tuple[Track, ...]
    #: False if a rank that may belong here is missing.
    complete: bool
    #: Groups with members that don't share these steps.
    unmatched_groups: frozenset[str]


@dataclass(frozen=True, eq=False)
class Run:
    replicas: tuple[Replica, ...]
    #: The missing ranks in words, such as "ranks 1-7 of 8"; "" if all are here.
    missing: str

    @property
    def tracks(self) -> list[Track]:
        return [track for replica in self.replicas for track in replica.tracks]


def rank_of(track: Track) -> int:
    return track.rank or 0


def name_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Such as "rank 2", or "ranks 1-3, 7"."""
    members = set(numbers)
    firsts = sorted(n for n in members if n - 1 not in members)
    lasts = sorted(n for n in members if n + 1 not in members)
    ranges = (f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"{noun}{'s' if len(members) > 1 else ''} {', '.join(ranges)}"


def runs_of(profile: Profile) -> list[Run]:
    """The runs that hold single steps. A rank that recorded none counts as missing."""
    by_run: dict[str, list[Track]] = defaultdict(list)
    for track in profile.tracks:
        if not track.averaged and (len(track.steps) or track.gpu_busy_ms is not None):
            by_run[track.run].append(track)
    return [_lay_out(tracks) for tracks in by_run.values()]


def _lay_out(tracks: Sequence[Track]) -> Run:
    by_replica: dict[int, dict[int, Track]] = defaultdict(dict)
    for track in sorted(tracks, key=lambda t: (t.replica, rank_of(t), len(t.steps))):
        by_replica[track.replica][rank_of(track)] = track  # of two copies, the longer stays
    world_size = min(max(track.setup.world_size or 0 for track in tracks), MAX_WORLD_SIZE)
    data_parallel = max(track.setup.data_parallel or 1 for track in tracks)
    ranks = [rank for members in by_replica.values() for rank in members]
    if len(set(ranks)) < len(ranks):
        return _separate_worlds(by_replica, world_size, data_parallel)
    return _one_world(by_replica, world_size, data_parallel)


def _absent(present: Iterable[int], size: int) -> set[int]:
    numbers = set(present)
    return set(range(min(max(size, max(numbers) + 1), MAX_WORLD_SIZE))) - numbers


def _one_world(by_replica: dict[int, dict[int, Track]], world_size: int, data_parallel: int) -> Run:
    """Ranks are numbered across the replicas, so a group can span them."""
    everyone = {rank: track for members in by_replica.values() for rank, track in members.items()}
    absent = _absent(everyone, world_size)
    size = len(absent) + len(everyone)
    users = Counter(name for members in by_replica.values() for name in _groups(members.values()))
    crossing = {name for name, count in users.items() if count > 1}
    if crossing and not absent and keep_in_step(list(everyone.values())):
        return Run((_replica(0, dict(sorted(everyone.items())), True, set()),), "")
    replicas = []
    for number, members in by_replica.items():
        whole = data_parallel > 1 and len(members) * data_parallel == size
        # With other replicas' ranks missing, nothing shows which groups reach them.
        unmatched = crossing | ({""} if len(members) < size else set())
        replicas.append(_replica(number, members, not absent or whole, unmatched))
    return Run(tuple(replicas), f"{name_numbers('rank', absent)} of {size}" if absent else "")


def _separate_worlds(
    by_replica: dict[int, dict[int, Track]], world_size: int, data_parallel: int
) -> Run:
    """Each replica numbers its ranks from 0."""
    replicas, missing = [], []
    for number, members in by_replica.items():
        if absent := _absent(members, world_size):
            missing.append(f"{name_numbers('rank', absent)} of replica {number}")
        replicas.append(_replica(number, members, not absent, set()))
    if absent := set(range(min(data_parallel, MAX_WORLD_SIZE))) - by_replica.keys():
        missing.append(f"{name_numbers('replica', absent)} of {data_parallel}")
    return Run(tuple(replicas), "; ".join(missing))


def _groups(tracks: Iterable[Track]) -> set[str]:
    return {name for track in tracks if track.collectives for name in track.collectives.groups}


def _replica(
    number: int, members: dict[int, Track], complete: bool, unmatched: set[str]
) -> Replica:
    tracks = tuple(members.values())
    if any((track.setup.pipeline_parallel or 1) > 1 for track in tracks):
        unmatched = unmatched | {""}  # a call with no group stays within its stage
    return Replica(number, tracks, complete, frozenset(unmatched))
