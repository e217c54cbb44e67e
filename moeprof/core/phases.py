"""The phases that split a step, and the kinds of step."""

PHASES = (
    "draft",
    "attention",
    "router",
    "dispatch",
    "experts",
    "combine",
    "collective",
    "other",
    "sample",
    "idle",
)
PHASE_INDEX = {phase: index for index, phase in enumerate(PHASES)}

#: The target's forward pass. `verify` is these and `sample`, where k > 0.
FORWARD_PHASES = PHASES[PHASE_INDEX["attention"] : PHASE_INDEX["other"] + 1]
#: The phases that every forward pass has, and that a graph or a compiler may hide.
MODEL_PHASES = ("attention", "router", "experts")
COMMUNICATION_PHASES = ("dispatch", "combine", "collective")

KINDS = ("decode", "prefill", "mixed", "unknown")
KIND_INDEX = {kind: index for index, kind in enumerate(KINDS)}
DECODE, PREFILL, MIXED, UNKNOWN = range(len(KINDS))

#: A gap longer than this many steps is a wait for requests, and belongs to no step.
WAIT_STEPS = 10
#: A step is host-bound if the device waits for launches for more than this share of it.
HOST_BOUND_SHARE = 0.5
