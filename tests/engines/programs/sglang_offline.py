"""SGLang's own Engine on MODEL with the OPTIONS in JSON. It writes each answer's facts to RESULT.

It runs on the CPU from the released source, with its Triton kernels in Triton's interpreter.
Packages that it imports but doesn't call on this path are empty.
"""

import json
import multiprocessing
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

ABSENT = ("sgl_kernel", "torchvision", "IPython")
TOKENS = 8
#: Planted before each request reaches the scheduler.
TOKENISING_S = 0.4


class Empty(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(side_effect=NotImplementedError(f"{self.__name__}.{name}"))


class EmptyForSglang:
    """Finds the absent packages for SGLang alone: transformers must go on seeing none."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in ABSENT:
            return None
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        asks = frame.f_globals["__name__"].startswith("sglang")
        return ModuleSpec(name, self, is_package=True) if asks else None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        pass


def load_engine():
    import transformers  # noqa: F401

    sys.meta_path.append(EmptyForSglang())
    sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = Empty("images")
    from sglang.kernels.ops.speculative import spec_tree
    from sglang.srt.entrypoints.engine import Engine

    spec_tree._is_xpu = True  # the branch that builds and verifies draft trees with Triton
    # Its processes inherit all of this, and are spared a minute of imports.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    return Engine


def main(model, options, result):
    engine = load_engine()(
        model_path=model,
        device="cpu",
        dtype="float32",
        attention_backend="triton",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_cuda_graph=True,
        host="127.0.0.1",
        context_length=256,
        max_total_tokens=2048,
        max_running_requests=4,
        mem_fraction_static=0.9,
        **json.loads(options),
    )
    from sglang.srt.observability.req_time_stats import APIServerReqTimeStats

    APIServerReqTimeStats.set_tokenize_finish_time = lambda stats: time.sleep(TOKENISING_S)
    greedy = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
    answers = [engine.generate(prompt, greedy) for prompt in ("one two three one", "The quick")]
    engine.shutdown()  # at once: the last steps must still reach the trace
    Path(result).write_text(json.dumps([answer["meta_info"] for answer in answers]))
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
