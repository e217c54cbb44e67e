"""The CUDA driver calls that twins need, through cuda-bindings. Handles are plain numbers."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

from cuda.bindings import driver as cu

from moeprof.record.arena import Arena, device_shortage
from moeprof.record.cuda_clock import raw_stream
from moeprof.record.graphs import ptx
from moeprof.record.graphs.demangle import demangle
from moeprof.record.graphs.splice import ONCE_STARTED, PLAIN, Edge, EdgeKind, Frontier, Node

#: For the twins' stamps and for their copies of ids: on the device, where each twin has its own,
#: and on the host, where each replay has its own until it has been read.
STAMPS_BYTES, DEVICE_IDS_BYTES, HOST_IDS_BYTES = 1 << 20, 23 << 20, 2 << 20

_NODE = cu.CUgraphNodeType
_KERNEL = _NODE.CU_GRAPH_NODE_TYPE_KERNEL
_COPY_NAMES = {_NODE.CU_GRAPH_NODE_TYPE_MEMCPY: "Memcpy", _NODE.CU_GRAPH_NODE_TYPE_MEMSET: "Memset"}


class _EdgeData(ctypes.Structure):
    """CUgraphEdgeData, as cuda.h has it."""

    _fields_ = (
        *((name, ctypes.c_ubyte) for name in ("from_port", "to_port", "type")),
        ("reserved", ctypes.c_ubyte * 5),
    )


class DriverError(RuntimeError):
    pass


def _call(name: str, *arguments: Any) -> Any:
    """The call's results: one value, or a list of them. In CUDA 12 edge data needs a _v2 call."""
    function = getattr(cu, name)
    if "Dependencies" in name or "CaptureInfo" in name:
        function = getattr(cu, f"{name}_v3", None) or getattr(cu, f"{name}_v2", function)
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{name} gave {status.name}")
    return results[0] if len(results) == 1 else results


def _edge_data(kind: EdgeKind) -> list[Any]:
    data = cu.CUgraphEdgeData()
    data.from_port, data.type = kind
    return [data]


def _nodes(nodes: Iterable[Node]) -> list[Any]:
    return [cu.CUgraphNode(node) for node in nodes]


def _kind(node: Node) -> Any:
    return _call("cuGraphNodeGetType", cu.CUgraphNode(node))


class Driver:
    """One device's stamp kernels and their memory. Make it outside any capture."""

    def __init__(self, device: int) -> None:
        self.device = device
        _call("cuInit", 0)
        self._handle = _call("cuDeviceGet", device)
        self._context = _call("cuDevicePrimaryCtxRetain", self._handle)
        with self.entered():
            self._load()

    def free_bytes(self) -> int:
        return int(_call("cuMemGetInfo")[0])

    def _load(self) -> None:
        if shortage := device_shortage(self.free_bytes(), STAMPS_BYTES + DEVICE_IDS_BYTES):
            raise MemoryError(shortage)
        major = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        self._early_launch = _call("cuDeviceGetAttribute", major, self._handle) >= 9
        text = ctypes.create_string_buffer(ptx.ptx(self._early_launch).encode())
        self._module = _call("cuModuleLoadData", ctypes.addressof(text))
        self._functions = {
            name: _call("cuModuleGetFunction", self._module, f"moeprof_{name}".encode())
            for name in ("pause", "stamp", "copy")
        }
        device = int(_call("cuMemAlloc", STAMPS_BYTES + DEVICE_IDS_BYTES))
        host = int(_call("cuMemHostAlloc", STAMPS_BYTES + HOST_IDS_BYTES, 0))
        self.device_memory = Arena(device, STAMPS_BYTES)
        self.host_memory = Arena(host, STAMPS_BYTES)
        self.device_ids = Arena(device + STAMPS_BYTES, DEVICE_IDS_BYTES)
        self.host_ids = Arena(host + STAMPS_BYTES, HOST_IDS_BYTES)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this device current for the block. Stream 0 is the current device's default one."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()  # unchecked: a graph that has run must not seem to have failed

    def close(self) -> None:
        with self.entered():
            _call("cuMemFree", self.device_memory.address)
            _call("cuMemFreeHost", self.host_memory.address)
            _call("cuModuleUnload", self._module)
        _call("cuDevicePrimaryCtxRelease", self._handle)

    # During a capture

    def frontier(self) -> Frontier | None:
        """None if the current stream is no part of a capture."""
        status, _, _, nodes, *_ = _call("cuStreamGetCaptureInfo", raw_stream(self.device))
        if status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return None
        return frozenset(map(int, nodes))

    def clone_capture(self, nodes: Iterable[Node]) -> tuple[int, int, dict[Node, Node]]:
        """A clone of the graph being captured, its size, and what `nodes` became in it."""
        status, _, graph, *_ = _call("cuStreamGetCaptureInfo", raw_stream(self.device))
        if status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            raise DriverError("the capture has failed")
        clone = _call("cuGraphClone", graph)
        found = {n: int(_call("cuGraphNodeFindInClone", cu.CUgraphNode(n), clone)) for n in nodes}
        return int(clone), _call("cuGraphGetNodes", clone)[-1], found

    # Reading and editing a clone

    def nodes(self, graph: int) -> list[Node]:
        handle = cu.CUgraph(graph)
        return [
            *map(int, _call("cuGraphGetNodes", handle, _call("cuGraphGetNodes", handle)[-1])[0])
        ]

    def edges(self, graph: int) -> dict[Edge, EdgeKind]:
        """Straight from the driver, since the kinds that cuda-bindings gives are not reliable."""
        get, count = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2, ctypes.c_size_t()

        def fill(*arrays: Any) -> None:
            if status := get(ctypes.c_void_p(graph), *arrays, ctypes.byref(count)):
                raise DriverError(f"cuGraphGetEdges gave {cu.CUresult(status).name}")

        fill(None, None, None)
        sources, targets = ((ctypes.c_void_p * count.value)() for _ in range(2))
        kinds = (_EdgeData * count.value)()
        if count.value:
            fill(sources, targets, kinds)
        return {
            (source, target): (kind.from_port, kind.type)
            for source, target, kind in zip(sources, targets, kinds, strict=True)
        }

    def name(self, node: Node) -> str | None:
        """As a profiler shows it, or None for a node that does no work on the device."""
        if (kind := _kind(node)) != _KERNEL:
            return _COPY_NAMES.get(kind)
        try:
            launch = _call("cuGraphKernelNodeGetParams", cu.CUgraphNode(node))
            if int(launch.func):
                return demangle(_call("cuFuncGetName", launch.func))
            return demangle(_call("cuKernelGetName", launch.kern))
        except DriverError:
            return ""

    def add_pause(self, graph: int, after: Node) -> Node:
        pause = self._add_kernel(graph, "pause", 1, None)
        self.add_edge(graph, (after, pause))
        return pause

    def add_stamp(
        self,
        graph: int,
        after: Frontier,
        address: int,
        ids: ptx.ExpertIds | None = None,
        copy_address: int = 0,
        *,
        kinds: Mapping[Node, EdgeKind] | None = None,
    ) -> Node:
        """A node that writes the time to `address`, and any `ids` to `copy_address`."""
        if ids is None:
            stamp = self._add_kernel(graph, "stamp", 1, ((address,), (ctypes.c_void_p,)))
        else:
            values = (address, copy_address, *astuple(ids))
            types = (ctypes.c_void_p,) * 3 + (ctypes.c_uint32,) * (len(values) - 3)
            stamp = self._add_kernel(graph, "copy", ptx.COPY_THREADS, (values, types))
        for node in after:
            early = self._early_launch and len(after) == 1 and _kind(node) == _KERNEL
            usual = ONCE_STARTED if early else PLAIN
            self.add_edge(graph, (node, stamp), (kinds or {}).get(node, usual))
        return stamp

    def add_edge(self, graph: int, edge: Edge, kind: EdgeKind = PLAIN) -> None:
        ends = _nodes(edge[:1]), _nodes(edge[1:])
        _call("cuGraphAddDependencies", cu.CUgraph(graph), *ends, _edge_data(kind), 1)

    def remove_edge(self, graph: int, edge: Edge, kind: EdgeKind) -> None:
        ends = _nodes(edge[:1]), _nodes(edge[1:])
        _call("cuGraphRemoveDependencies", cu.CUgraph(graph), *ends, _edge_data(kind), 1)

    def destroy_graph(self, graph: int) -> None:
        _call("cuGraphDestroy", cu.CUgraph(graph))

    # Running a twin

    def instantiate(self, graph: int) -> int:
        # As torch does, so that streams keep their priorities.
        flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        # Never call cuGraphUpload: it slows every kernel of every graph in the process by 0.18 µs.
        return int(_call("cuGraphInstantiate", cu.CUgraph(graph), int(flags)))

    def update(self, executable: int, graph: int) -> bool:
        """Make it launch `graph` from now on. False if that has other nodes or edges."""
        status, *_ = cu.cuGraphExecUpdate(cu.CUgraphExec(executable), cu.CUgraph(graph))
        return bool(status == cu.CUresult.CUDA_SUCCESS)

    def launch(self, executable: int) -> None:
        stream = raw_stream(self.device)
        with self.entered():
            _call("cuGraphLaunch", cu.CUgraphExec(executable), stream)

    def copy_to_host(self, host_address: int, device_address: int, size_bytes: int) -> None:
        stream = raw_stream(self.device)
        with self.entered():
            _call("cuMemcpyDtoHAsync", host_address, device_address, size_bytes, stream)

    def destroy_executable(self, executable: int) -> None:
        _call("cuGraphExecDestroy", cu.CUgraphExec(executable))

    def _add_kernel(self, graph: int, name: str, threads: int, arguments: Any) -> Node:
        launch = cu.CUDA_KERNEL_NODE_PARAMS()
        launch.func = self._functions[name]
        launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
        if arguments is not None:
            launch.kernelParams = arguments
        return int(_call("cuGraphAddKernelNode", cu.CUgraph(graph), [], 0, launch))
