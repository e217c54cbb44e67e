"""A simulated GPU that runs graphs of named kernels, in place of the driver and CUDAGraph."""

import ctypes
import itertools
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from moeprof.record.arena import Arena
from moeprof.record.graphs.ptx import COPY_WORDS, ExpertIds
from moeprof.record.graphs.splice import PLAIN, Topology

STAMP_NS = 1000
PAUSE_NS = 2700
COUNT_NS = 9000


@dataclass
class Kernel:
    name: str
    duration_ns: int
    #: Where a stamp writes.
    address: int | None = None
    #: What it copies, and where to.
    ids: ExpertIds | None = None
    copy_address: int = 0
    #: The seed and the offset that it draws with.
    state: list[torch.Tensor] | None = None
    #: What it takes longer unless it is launched early, over programmatic edges.
    start_up_ns: int = 0


class Generator:
    offset = 0

    def initial_seed(self):
        return 2**64 - 5

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


class Ids(torch.Tensor):
    """A router's choices, as if on the device."""

    is_cuda = True


class FakeDevice:
    """Also the Driver. Work is done the moment that it is launched, and moves `now_ns` on."""

    device = 0
    free_memory_bytes = 1 << 30

    def __init__(self):
        self.now_ns = 0
        self.ran = []
        self.graphs = {}
        self.executables = {}
        self.twin_launches = self.updates = 0
        self.generator = Generator()
        self.drawn = []
        self._draws = []
        self.capturing = None
        self.tips = frozenset()
        self._handles = itertools.count(1)
        self._memory = ctypes.create_string_buffer(4 << 20)
        self.device_memory, self.host_memory, self.device_ids, self.host_ids = (
            Arena(ctypes.addressof(self._memory) + (part << 20), 1 << 20) for part in range(4)
        )

    # What a server does

    def kernel(self, name, duration_ms, overlap_ms=0):
        kernel = Kernel(name, round(duration_ms * 1e6), start_up_ns=round(overlap_ms * 1e6))
        kinds = dict.fromkeys(self.tips, (1, 1) if overlap_ms else PLAIN)
        self.tips = frozenset([self._add(self.capturing, kernel, self.tips, kinds)])

    def draw(self, generator):
        """As in torch, a replay fills in the generator's state, and then moves it on."""
        state = [torch.zeros(1, dtype=torch.int64) for _ in ("seed", "offset")]
        self._draws.append((generator, state))
        self.tips = frozenset([self._add(self.capturing, Kernel("", 0, state=state), self.tips)])

    def graph_class(device):
        class Graph:
            def capture_begin(self):
                self.handle = device.capturing = next(device._handles)
                device.graphs[self.handle], device.tips = ({}, {}), frozenset()

            def capture_end(self):
                device.capturing = None
                self.content = device.graphs.pop(self.handle)
                self.draws, device._draws = device._draws, []

            def replay(self):
                for generator, (seed, offset) in self.draws:
                    seed.fill_(generator.initial_seed() - 2**64)
                    offset.fill_(generator.offset)
                    generator.offset += 4
                device.run(*self.content)

            def raw_cuda_graph_exec(self):
                return self.content

            def reset(self):
                del self.content

        return Graph

    def run(self, kernels, edges):
        topology = Topology(kernels, edges)
        ends_ns = {}
        for node in topology.launch_order():
            start_ns = max((ends_ns[n] for n in topology.before[node]), default=self.now_ns)
            kernel = kernels[node]
            late = any(edges[source, node] == PLAIN for source in topology.before[node])
            ends_ns[node] = start_ns + kernel.duration_ns + late * kernel.start_up_ns
            if kernel.state is not None:
                words = (ctypes.c_int64.from_address(held.data_ptr()) for held in kernel.state)
                self.drawn.append(tuple(word.value for word in words))
            elif kernel.ids is not None:
                self._copy_ids(kernel.ids, kernel.copy_address)
                words = start_ns, start_ns + COUNT_NS
                (ctypes.c_uint64 * COPY_WORDS).from_address(kernel.address)[:] = words
            elif kernel.address is not None:
                ctypes.c_uint64.from_address(kernel.address).value = start_ns
            elif kernel.name:
                self.ran.append(kernel.name)
        self.now_ns = max(ends_ns.values())

    def _copy_ids(self, ids, address):
        kind = ctypes.c_uint16 if ids.size_bytes == 2 else ctypes.c_uint32
        copy = (ctypes.c_uint16 * ids.total).from_address(address)
        for at in range(ids.total):
            row, column = divmod(at, ids.columns)
            offset = row * ids.row_stride_bytes + column * ids.column_stride_bytes
            copy[at] = min(kind.from_address(ids.address + offset).value, 65535)

    # The Driver

    def entered(self):
        return nullcontext()

    def free_bytes(self):
        return self.free_memory_bytes

    def close(self):
        pass

    def frontier(self):
        return self.tips if self.capturing else None

    def clone_capture(self, nodes):
        kernels, edges = self.graphs[self.capturing]
        moved = {node: next(self._handles) for node in kernels}
        clone = next(self._handles)
        self.graphs[clone] = (
            {moved[node]: kernel for node, kernel in kernels.items()},
            {(moved[a], moved[b]): kind for (a, b), kind in edges.items()},
        )
        return clone, len(kernels), {node: moved[node] for node in nodes}

    def nodes(self, graph):
        return list(self.graphs[graph][0])

    def edges(self, graph):
        return dict(self.graphs[graph][1])

    def name(self, node):
        return next(kernels[node].name for kernels, _ in self.graphs.values() if node in kernels)

    def add_pause(self, graph, after):
        return self._add(graph, Kernel("", PAUSE_NS), [after])

    def add_stamp(self, graph, after, address, ids=None, copy_address=0, kinds=None):
        duration_ns = STAMP_NS if ids is None else STAMP_NS + COUNT_NS
        return self._add(graph, Kernel("", duration_ns, address, ids, copy_address), after, kinds)

    def add_edge(self, graph, edge, kind=PLAIN):
        self.graphs[graph][1][edge] = kind

    def remove_edge(self, graph, edge, kind):
        assert self.graphs[graph][1].pop(edge) == kind

    def destroy_graph(self, graph):
        del self.graphs[graph]

    def instantiate(self, graph):
        self.executables[handle := next(self._handles)] = self.graphs[graph]
        return handle

    def update(self, executable, graph):
        if alike := [*map(len, self.graphs[graph])] == [*map(len, self.executables[executable])]:
            self.executables[executable] = self.graphs[graph]
            self.updates += 1
        return alike

    def launch(self, executable):
        self.twin_launches += 1
        self.run(*self.executables[executable])

    def copy_to_host(self, host_address, device_address, size_bytes):
        ctypes.memmove(host_address, device_address, size_bytes)

    def destroy_executable(self, executable):
        del self.executables[executable]

    def _add(self, graph, kernel, after, kinds=None):
        kernels, edges = self.graphs[graph]
        kernels[node := next(self._handles)] = kernel
        edges.update({(source, node): (kinds or {}).get(source, PLAIN) for source in after})
        return node
