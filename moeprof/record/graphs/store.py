"""The graphs that have been captured, and the twins of those in use, within the memory allowed."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from typing import TYPE_CHECKING

from moeprof.record.arena import device_shortage
from moeprof.record.graphs.capture import Blueprint
from moeprof.record.graphs.twin import NothingToTime, Twin

if TYPE_CHECKING:
    from moeprof.record.graphs.driver import Driver
    from moeprof.record.graphs.randomness import Randomness

#: What driver 580 takes for each node: of the host's memory for a clone, and of the host's and
#: the device's once that clone can be launched.
CLONE_BYTES_PER_NODE, LAUNCHABLE_BYTES_PER_NODE, DEVICE_BYTES_PER_NODE = 2900, 6800, 3072
#: A twin that has given no phases yet keeps its place for this many steps after its last use, so
#: that two never take turns without either giving any.
GRACE_STEPS = 8

NO_PHASES = "no hook ran in it, and its kernels' names show no phase"
NO_HOST_MEMORY = "the server's graphs don't all fit in graph_memory_mb"


class Watched:
    """One of the server's graphs."""

    def __init__(
        self, driver: Driver, blueprint: Blueprint, randomness: Randomness, layer: int | None
    ) -> None:
        self.driver = driver
        self.randomness = randomness
        #: Its layer, if it is one piece of a forward pass.
        self.layer = layer
        self.clone, self.nodes = blueprint.clone, blueprint.nodes
        self.has_spans = bool(blueprint.spans)
        #: The blueprint is let go once the clone has been made a twin.
        self.blueprint: Blueprint | None = blueprint
        self.twin: Twin | None = None
        self.executable: int | None = None
        #: The first launch of an executable also uploads it, so its times are not the graph's.
        self.launches = 0
        #: Held to launch the twin, and to destroy it.
        self.lock = threading.Lock()
        #: Why it has no twin, once that is settled, and why it had none at the last try.
        self.refusal: str | None = None
        self.shortage: str | None = None
        #: The last sampled step that ran it.
        self.used_seq = -1

    @property
    def form(self) -> tuple[object, ...]:
        return self.driver, self.nodes, self.twin and self.twin.form


class TwinStore:
    """Any thread may call `want` and `retire`. The rest needs the collector's device lock."""

    def __init__(self, device_bytes: int, host_bytes: int) -> None:
        self._device_bytes = device_bytes
        self._host_bytes = host_bytes
        #: Each with its place in the order of capture.
        self._graphs: dict[Watched, int] = {}
        self._captures = itertools.count()
        #: Of the graphs that are in `_graphs`, and of those among them that can be launched.
        self._cloned_nodes = 0
        self._ready: dict[Watched, None] = {}
        self._wanted: dict[Watched, None] = {}
        self._retired: deque[Watched] = deque()

    def want(self, graph: Watched) -> None:
        self._wanted[graph] = None

    def retire(self, graph: Watched, refusal: str) -> None:
        """Never run its twin again. The memory is freed later, when no capture is under way."""
        graph.refusal = graph.refusal or refusal
        self._retired.append(graph)

    def add(self, graph: Watched) -> None:
        self._graphs[graph] = next(self._captures)
        self._cloned_nodes += graph.nodes

    def prepare(self, graph: Watched) -> None:
        """Splice in the stamps. That takes tens of milliseconds, so it is best done at capture."""
        blueprint, graph.blueprint = graph.blueprint, None
        if blueprint is not None and not graph.refusal:
            try:
                with graph.driver.entered():
                    graph.twin = Twin(graph.driver, blueprint)
                graph.nodes += graph.twin.added_nodes
                self._cloned_nodes += graph.twin.added_nodes
            except NothingToTime:
                self.retire(graph, NO_PHASES)
            except Exception as error:
                self.retire(graph, f"its twin could not be built ({error})")
        self._free_retired()
        while (needless := self._least_missed()) is not None:
            self.retire(needless, NO_HOST_MEMORY)
            self._free_retired()
        self._make_room(0, self._by_last_use())

    def tend(self) -> None:
        """Free what was retired, and build the twins that have been asked for."""
        self._free_retired()
        for graph in list(self._wanted):
            self._build(graph)
            del self._wanted[graph]

    def close(self) -> None:
        for graph in self._graphs:
            self.retire(graph, "the Recorder has closed")
        self._free_retired()

    def _build(self, graph: Watched) -> None:
        if graph.blueprint is not None:
            self.prepare(graph)
        if graph.refusal or graph.executable is not None:
            return
        built = self._by_last_use()
        older = [each for each in built if each.used_seq < max(graph.used_seq, 0)]
        kept_nodes = sum(each.nodes for each in built if each not in older)
        graph.shortage = self._overflow(kept_nodes + graph.nodes)
        since = graph.used_seq - GRACE_STEPS
        spare = [g for g in older if g.used_seq < max(since, 0) or g.launches > 1]
        if graph.shortage:
            return
        try:
            if self._take_over(graph, spare) or not self._make_room(graph.nodes, spare):
                return
            with graph.driver.entered():
                needed_bytes = graph.nodes * DEVICE_BYTES_PER_NODE
                graph.shortage = device_shortage(graph.driver.free_bytes(), needed_bytes)
                if not graph.shortage:
                    graph.launches = 0
                    graph.executable = graph.driver.instantiate(graph.clone)
                    self._ready[graph] = None
        except Exception as error:
            self.retire(graph, f"its twin could not be built ({error})")

    def _take_over(self, graph: Watched, spare: list[Watched]) -> bool:
        """Reuse the executable of a graph of the same form, if there is no room for another.

        The server can launch nothing while the driver builds one, and an update is far quicker.
        CUDA doesn't promise to compare the edges' kinds, and a wrong one starts a kernel too soon.
        """
        alike = [g for g in spare if g.form == graph.form]
        if not (alike and self._overflow(graph.nodes + sum(g.nodes for g in self._ready))):
            return False
        executable = self._give_up_executable(alike[0])
        spare.remove(alike[0])
        with graph.driver.entered():
            if not graph.driver.update(executable, graph.clone):
                graph.driver.destroy_executable(executable)
                return False
        graph.launches, graph.executable, self._ready[graph] = 0, executable, None
        return True

    def _by_last_use(self) -> list[Watched]:
        return sorted(self._ready, key=lambda graph: graph.used_seq)

    def _host_shortage(self, launchable_nodes: int) -> bool:
        clones_bytes = self._cloned_nodes * CLONE_BYTES_PER_NODE
        return clones_bytes + launchable_nodes * LAUNCHABLE_BYTES_PER_NODE > self._host_bytes

    def _overflow(self, launchable_nodes: int) -> str | None:
        if launchable_nodes * DEVICE_BYTES_PER_NODE > self._device_bytes:
            return "its twin doesn't fit in twin_memory_mb"
        return NO_HOST_MEMORY if self._host_shortage(launchable_nodes) else None

    def _make_room(self, nodes: int, spare: list[Watched]) -> bool:
        """Turn the first of `spare` back into clones, until `nodes` more can be launched."""
        nodes += sum(each.nodes for each in self._ready)
        for graph in spare:
            if self._overflow(nodes):
                nodes -= graph.nodes
                self._drop_executable(graph)
        return not self._overflow(nodes)

    def _least_missed(self) -> Watched | None:
        """The clone to let go, if they leave too little memory to launch twins.

        The pieces of a pass go first, oldest first, until two of the largest twins fit. Other
        clones go only until one fits: a large one, with close neighbours in the order of capture.
        Engines capture their batch sizes from the largest down. So this keeps all the small
        sizes, and leaves ever wider gaps among the large ones. Graphs that were used go last.
        """
        largest = max((graph.nodes for graph in self._graphs), default=0)
        unused = [graph for graph in self._graphs if graph.used_seq < 0] or [*self._graphs]
        pieces = [graph for graph in unused if graph.layer is not None]
        if pieces and self._host_shortage(2 * largest):
            return pieces[0]
        if not (unused and self._host_shortage(largest)):
            return None
        most_nodes = max(graph.nodes for graph in unused)
        large = [graph for graph in unused if 2 * graph.nodes >= most_nodes]
        if len(large) < 3:
            return large[0]
        places = [self._graphs[graph] for graph in large]

        def loss(at: int) -> float:
            return (places[at + 1] - places[at - 1]) / (places[-1] - places[at])

        return large[min(range(1, len(large) - 1), key=loss)]

    def _give_up_executable(self, graph: Watched) -> int:
        with graph.lock:
            executable, graph.executable = graph.executable, None
        assert executable is not None
        del self._ready[graph]
        return executable

    def _drop_executable(self, graph: Watched) -> None:
        if graph in self._ready:
            with graph.driver.entered():
                graph.driver.destroy_executable(self._give_up_executable(graph))

    def _free_retired(self) -> None:
        while self._retired:
            graph = self._retired.popleft()
            if self._graphs.pop(graph, None) is not None:
                self._cloned_nodes -= graph.nodes
                self._drop_executable(graph)
                with graph.driver.entered():
                    graph.driver.destroy_graph(graph.clone)
                if graph.twin is not None:
                    graph.twin.release()
                graph.twin = graph.blueprint = None
