"""The worker extension with which `vllm_overhead.py` takes moeprof off a running server's steps."""

STEP_METHODS = ("execute_model", "sample_tokens")


class Bypass:
    def bypass_moeprof(self, arm):
        """moeprof wraps the worker's instance, so the class still has vLLM's own methods."""
        own = vars(self)
        wrappers = own.setdefault("_wrappers", {n: own[n] for n in STEP_METHODS if n in own})
        if bool(wrappers) == (arm == "alone"):
            raise RuntimeError(f"The {arm} server has these wrappers: {list(wrappers)}")
        for name in wrappers:
            own.pop(name, None)
        if arm == "recorded":
            own.update(wrappers)
