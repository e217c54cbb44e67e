"""Where stamps go in a graph. Pure: nodes are numbers, and edges are pairs."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_

Node = int
Edge = tuple[Node, Node]
#: A place in a graph: the nodes that have just finished there. Empty at the very start.
Frontier = frozenset[Node]
START: Frontier = frozenset()
#: An edge's source port and type. Over a programmatic edge (type 1) the target is launched early:
#: when the source says so (port 1), or once all its blocks have started (port 2).
EdgeKind = tuple[int, int]
PLAIN, ON_TRIGGER, ONCE_STARTED = (0, 0), (1, 1), (2, 1)


class Topology:
    def __init__(self, nodes: Iterable[Node], edges: Iterable[Edge]) -> None:
        self.before: dict[Node, set[Node]] = {node: set() for node in nodes}
        self.after: dict[Node, set[Node]] = {node: set() for node in self.before}
        for source, target in edges:
            self.after[source].add(target)
            self.before[target].add(source)

    @property
    def end(self) -> Frontier:
        return frozenset(node for node, targets in self.after.items() if not targets)

    def followers(self, frontier: Frontier) -> set[Node]:
        """The nodes that wait for all of `frontier`, and so lose nothing by waiting for a stamp."""
        if not frontier:
            return {node for node, sources in self.before.items() if not sources}
        return set.intersection(*(self.after[node] for node in frontier))

    def launch_order(self) -> list[Node]:
        """Every node after those that it waits for, and otherwise as they were captured."""
        nodes = list(self.before)
        place = {node: index for index, node in enumerate(nodes)}
        waiting = {node: len(sources) for node, sources in self.before.items()}
        ready = [place[node] for node in nodes if not waiting[node]]
        order = []
        while ready:
            order.append(node := nodes[heapq.heappop(ready)])
            for target in self.after[node]:
                waiting[target] -= 1
                if not waiting[target]:
                    heapq.heappush(ready, place[target])
        return order


class Ancestry:
    """Which nodes have finished at each place in a graph, whatever streams they were on."""

    def __init__(self, topology: Topology) -> None:
        self.order = topology.launch_order()
        self.place = {node: index for index, node in enumerate(self.order)}
        self._before = topology.before
        #: A bit for the node, and for each one that it waits for, directly or not.
        self._bits: dict[Node, int] = {}
        for index, node in enumerate(self.order):
            self._bits[node] = self._finished(topology.before[node]) | 1 << index

    def _finished(self, nodes: Iterable[Node]) -> int:
        return reduce(or_, map(self._bits.__getitem__, nodes), 0)

    def precedes(self, nodes: Iterable[Node], frontier: Frontier) -> bool:
        return not self._finished(nodes) & ~self._finished(frontier)

    def between(self, start: Frontier, stop: Frontier | None) -> Iterator[Node]:
        """The nodes that have finished at `stop`, or at the end, and need not have at `start`."""
        bits = self._finished(self.order if stop is None else stop) & ~self._finished(start)
        while bits:
            yield self.order[index := bits.bit_length() - 1]
            bits ^= 1 << index

    def heaviest_path(self, counts: Callable[[Node], bool]) -> list[Node]:
        """The path from start to end with the most nodes that count, and then with the most."""
        weights: dict[Node, tuple[int, int]] = {}
        for node in self.order:
            heavy, length = max(map(weights.__getitem__, self._before[node]), default=(0, 0))
            weights[node] = heavy + counts(node), length + 1
        path: list[Node] = []
        choices: Iterable[Node] = self.order
        while choices:
            path.append(max(choices, key=lambda node: (weights[node], -self.place[node])))
            choices = self._before[path[-1]]
        return path[::-1]


@dataclass
class Splice:
    """A stamp waits for each frontier. The graph's order of work stays exactly as it was."""

    #: Edges that a path through a stamp now stands for.
    removed: set[Edge]
    #: For each frontier, the nodes that wait for its stamp.
    followers: dict[Frontier, set[Node]]

    def kinds_round(
        self, frontier: Frontier, kinds: Mapping[Edge, EdgeKind]
    ) -> tuple[dict[Node, EdgeKind], dict[Node, EdgeKind]]:
        """The kinds of the edges into a stamp, where they matter, and of those out of it.

        `kinds` are those of the graph's edges. A kernel that was launched early still is, so its
        start-up overlaps the kernel before it. The stamp is launched when that kernel would have
        been, and it straight after. It waits on the device for the stamp, which waits for the rest.
        """
        own = {
            target: {source: kinds[source, target] for source in frontier}
            for target in sorted(self.followers[frontier])
        }
        into = next((each for each in own.values() if any(k[1] for k in each.values())), {})
        return into, {t: ON_TRIGGER if into and own[t] == into else PLAIN for t in own}


def plan(topology: Topology, frontiers: Iterable[Frontier]) -> Splice:
    followers = {frontier: topology.followers(frontier) for frontier in frontiers}
    removed = {
        (source, target)
        for frontier, targets in followers.items()
        for source in frontier
        for target in targets
    }
    return Splice(removed, followers)
