"""Every k from one run, on a simulated server whose true steps are known, and on a real one."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from msgspec import structs

import moeprof
from benchmarks import one_run
from moeprof import MoeprofError
from moeprof.analysis.models.drivers import Graphs, Shapes, drafter_kind
from moeprof.core.expert_loads import ExpertLoads
from moeprof.core.profile import DraftPasses
from moeprof.core.setup import TREE, Setup
from tests.analysis.helpers import (
    NOTEBOOK_TRACE,
    SLOW_HOST_TRACE,
    distinct,
    phases,
    profile,
    track,
    words,
)

H200 = Setup(
    gpu="NVIDIA H200", clock="cuda", drafter="eagle3", num_experts=64, top_k=4, moe_layers=48
)
BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Server:
    setup: Setup = H200
    first_pass_ms: float = 0.35
    later_pass_ms: float = 0.3
    #: A step waits until the host has launched it, and for a pause between steps.
    host_ms: float = 0
    pause_ms: float = 0
    #: What the first 1, 2, ... tokens of a request are worth, in tokens of separate requests.
    worth: tuple = (1, 1.75, 2.4, 2.95, 3.45, 3.9, 4.35)

    def experts(self, k, batch, padding=0):
        """They vary from one step of a recording to the next."""
        luck = np.resize([1, 0.85, 1.15], len(batch)) if np.ndim(batch) == 1 else 1
        return distinct(luck * batch * np.array(self.worth)[k] + padding)

    def phases_ms(self, k, batch, context):
        return {
            "draft": (k > 0) * (self.first_pass_ms + (k - 1) * self.later_pass_ms),
            "attention": 1.42 + 0.08 * (k > 0) + 3e-5 * batch * context,
            "experts": 0.6 + 0.08 * self.experts(k, batch),
            "other": 0.5 + 0.004 * batch * (k + 1),
            "idle": self.pause_ms,
        }

    def step_ms(self, k, batch, context):
        return sum(self.phases_ms(k, batch, context).values())

    def record(self, k=3, batches=BATCHES, contexts=(400, 2500), hide=(), detailed=False):
        """One step in four is sampled, which adds 0.1 ms to it."""
        draw, batch = np.random.default_rng(0), np.repeat(batches, 40)
        context, sampled = draw.uniform(*contexts, len(batch)), np.arange(len(batch)) % 4 == 0
        pace = draw.normal(1, 0.003, len(batch)) + 0.1 * sampled / self.step_ms(k, batch, context)
        split = {name: ms * pace for name, ms in self.phases_ms(k, batch, context).items()}
        host_ms = self.host_ms * draw.lognormal(0, 0.2, len(batch))
        split["idle"] = split["idle"] + np.maximum(host_ms - sum(split.values()), 0)
        step_ms = sum(split.values())
        split["other"] = split["other"] + sum(split.pop(name) for name in hide)
        return profile(
            track(
                k=k,
                batch=batch,
                context=context,
                step_ms=step_ms,
                start_ms=np.cumsum(step_ms),
                sampled=sampled,
                phases_ms=np.where(sampled[:, None], phases(**split), np.nan),
                distinct_experts=np.where(sampled, self.experts(k, batch), np.nan),
                setup=self.setup,
                **(self._details(k, np.flatnonzero(sampled), batch[sampled]) if detailed else {}),
            )
        )

    def _details(self, k, seq, batch):
        blank = np.full(len(seq), np.nan)
        unused = ["experts_ms", "read_experts", "served_tokens", "kept_experts", "shared_experts"]
        loads = ExpertLoads(
            seq=seq,
            layer=0 * seq,
            tokens=np.zeros((len(seq), 64), np.uint8),
            paced=seq < 0,
            placement=0 * seq - 1,
            distinct_by_position=self.experts(np.arange(k + 1), batch[:, None]),
            **dict.fromkeys(unused, blank),
        )
        passes_ms = np.tile([self.first_pass_ms, *[self.later_pass_ms] * (k - 1)], (len(seq), 1))
        return {"expert_loads": loads, "draft_passes": DraftPasses(seq, passes_ms)}


def with_setup(server=None, **facts):
    return replace(server or Server(), setup=structs.replace(H200, **facts))


def vllm(**facts):
    return Setup(engine="vllm", clock="cuda", **facts)


def assert_predicted(server, recording, ks, batches=(1, 4, 16), contexts=(700, 8000), within=0.02):
    for each in recording.predict(ks, batches, contexts).predictions:
        true_ms = server.step_ms(each.k, each.batch, each.context)
        assert each.step_ms.value == pytest.approx(true_ms, rel=within), each
        assert each.step_ms.low < true_ms < each.step_ms.high, each


def test_one_k_gives_the_others():
    assert_predicted(Server(), Server().record(), [0, 1, 3, 6])


def test_one_stream_gives_other_k_from_the_size_of_an_expert():
    server = with_setup(expert_bytes=round(0.08 * 4.08e9 / 48))
    assert_predicted(server, server.record(batches=(1,)), [0, 1, 6], [1], [1500], within=0.03)


@pytest.mark.parametrize("drafter", ["dflash", "ngram"])
def test_a_drafter_without_a_pass_for_each_token_costs_the_same_at_every_k(drafter):
    server = with_setup(Server(first_pass_ms=1, later_pass_ms=0), drafter=drafter)
    assert_predicted(server, server.record(), [0, 1, 6])


@pytest.mark.parametrize(
    ("facts", "kind"),
    [
        ({"drafter": "mtp"}, "chain"),
        ({"drafter": "Qwen3-0.6B"}, "chain"),
        ({"drafter": "prompt lookup"}, "lookup"),
        ({"drafter_settings": json.dumps({"parallel_drafting": True})}, "block"),
        ({"drafter_settings": json.dumps({"speculative_eagle_topk": 4})}, "tree"),
        ({"conditions": ((TREE, "top-4"),)}, "tree"),
        ({"drafter_settings": "[1"}, "chain"),
    ],
)
def test_the_kind_of_drafter(facts, kind):
    assert drafter_kind(Setup(**facts)) == kind


@pytest.mark.parametrize(
    "server", [Server(first_pass_ms=1.2), Server(worth=(1, 2, 2.4, 2.7, 2.95, 3.15, 3.3))]
)
def test_timed_passes_and_counts_by_position_correct_the_usual_shapes(server):
    (usual,) = server.record().predict(1, 2, 700).predictions
    assert usual.step_ms.value != pytest.approx(server.step_ms(1, 2, 700), rel=0.03)
    assert_predicted(server, server.record(detailed=True), [0, 1, 6], within=0.025)


def test_a_forward_pass_that_is_not_split_still_gives_other_k():
    recording = Server().record(hide=("attention", "experts"))
    assert_predicted(Server(), recording, [1, 6], contexts=(700, 3000), within=0.04)
    with pytest.raises(MoeprofError, match="--gpu needs the phases"):
        recording.predict(3, gpu="H100")


def test_a_kernel_that_changes_with_the_tokens_does_so_at_every_k():
    class Switching(Server):
        def phases_ms(self, k, batch, context):
            found = super().phases_ms(k, batch, context)
            return found | {"experts": found["experts"] + 0.8 * (batch * (k + 1) > 24)}

    assert_predicted(Switching(), Switching().record(), [1, 6], (2, 3, 6, 8), [700], within=0.03)


def test_a_wait_for_the_host_is_in_the_k_that_ran_and_not_in_longer_steps():
    recording = Server(host_ms=5).record(batches=(1, 1, 1, 1, *BATCHES))
    ran, longer = (each.step_ms.value for each in recording.predict([3, 6], 1, 1450).predictions)
    assert Server().step_ms(3, 1, 1450) < 4.5 < 4.8 < ran < 5.2
    assert longer == pytest.approx(Server().step_ms(6, 1, 1450), rel=0.02)


def test_a_real_recording_predicts_the_steps_of_real_servers_at_other_k():
    served_ms = {(0, 1): 3.297, (0, 24): 7.92, (1, 1): 3.951, (1, 24): 8.918}
    served_ms |= {(6, 1): 5.786, (6, 24): 11.709}
    found = moeprof.load(NOTEBOOK_TRACE).predict([0, 1, 6], [1, 24], 580).predictions
    assert {(p.k, p.batch): p.step_ms.value for p in found} == pytest.approx(served_ms, rel=0.05)


def test_a_slow_host_widens_the_interval_of_every_step_that_it_could_hold_up():
    recording = moeprof.load(SLOW_HOST_TRACE)
    highs = [each.step_ms.high for each in recording.predict([3, 4, 5, 6], 1).predictions]
    assert min(np.diff(highs)) > -0.03


def test_a_pause_that_every_step_has_stays_at_every_k():
    assert_predicted(Server(pause_ms=0.6), Server(pause_ms=0.6).record(), [0, 6], [4], [700])


def test_an_expert_costs_its_reading_although_shared_ones_cost_too():
    """At most sizes, the kernel spends time on an expert that another token read."""

    class ByPairs(Server):
        def phases_ms(self, k, batch, context):
            found, tokens = super().phases_ms(k, batch, context), batch * (k + 1)
            shared = (distinct(tokens) - self.experts(k, batch)) * ((tokens <= 4) | (tokens >= 16))
            return found | {"experts": found["experts"] + 0.05 * shared}

    assert_predicted(ByPairs(), ByPairs().record(), [0], [1, 2], [700], within=0.05)


@pytest.mark.parametrize("routed", [0, 1])
def test_padding_reads_experts_where_the_counts_show_it(routed):
    class Padded(Server):
        def experts(self, k, batch):
            shapes = Shapes.of(k, batch, 0)
            padding = (Graphs.of(self.setup, 3).tokens(shapes) - shapes.tokens).squeeze()
            return super().experts(k, batch, routed * padding)

    server = with_setup(Padded(), engine="vllm")
    assert_predicted(
        server, server.record(batches=(1, 2, 3, 4, 5, 8)), [0, 6], [3, 9], [700], 0.025
    )


def test_one_samples_layers_give_the_cost_of_an_expert():
    (plain,) = Server().record(batches=[1]).tracks
    samples = replace(plain.steps.samples, distinct_experts=plain.steps.samples.expert_tokens)
    plain = replace(plain, steps=replace(plain.steps, samples=samples))  # with no counts
    seq = np.repeat(np.flatnonzero(plain.steps.split), 48)
    read = Server().experts(3, 1) + np.resize([-2, 0, 2], len(seq))
    loads = replace(
        Server()._details(3, seq, 1 + 0 * seq)["expert_loads"],
        read_experts=read,
        experts_ms=(0.6 + 0.08 * read) / 48,
    )
    tracks = plain, replace(plain, expert_loads=loads)
    without, layered = (profile(t).predict(3).cost_model.terms_ms for t in tracks)
    assert without["distinct_experts"] != pytest.approx(0.08, rel=0.1)
    assert layered["distinct_experts"] == pytest.approx(0.08, rel=0.1)


def test_cells_that_sampling_slowed_are_no_cliff_and_bar_nothing():
    (usual,) = Server().record().tracks
    forced = usual.steps.batch == 6
    steps = replace(
        usual.steps,
        step_ms=usual.steps.step_ms * np.where(forced, 3, 1),
        status=np.maximum(usual.steps.status, forced),
    )
    recording = profile(replace(usual, steps=steps))
    assert not any(cell.cliff or cell.suspect for cell in recording.report().cells)
    assert_predicted(Server(), recording, [3], [8], [700])


@pytest.mark.parametrize(
    ("setup", "padded", "most"),
    [
        (Setup(), [3, 12, 21, 35], np.inf),
        (vllm(), [4, 16, 21, 35], 512),
        (vllm(gpu="NVIDIA B200"), [4, 16, 21, 35], 1024),
        (vllm(graph_tokens=(4, 8, 16), max_requests=4), [4, 16, 21, 35], 512),
        (vllm(graph_tokens=(8, 32), max_requests=64), [8, 32, 35, 35], 32),
        (vllm(graph_tokens=()), [3, 12, 21, 35], np.inf),
        (Setup(engine="sglang", graph_tokens=(4, 8, 16, 32)), [4, 16, 28, 56], 56),
    ],
)
def test_steps_are_padded_to_the_graphs_that_their_k_would_have(setup, padded, most):
    graphs = Graphs.of(setup, 3)
    assert graphs.tokens(Shapes.of([0, 3, 6, 6], [3, 3, 3, 5], 0)).tolist() == padded
    assert graphs.most_tokens(6) == most


@pytest.mark.parametrize(
    ("server", "recorded", "setting", "way_out"),
    [
        (with_setup(graph_tokens=(8, 64)), {}, (6, 16), "112 tokens.*largest CUDA graph holds 64"),
        (Server(), {"k": 0}, (3,), "Only k = 0 was measured"),
        (Server(), {"hide": ["draft"]}, (5,), "drafter's time isn't known"),
        (Server(), {"batches": [1], "contexts": (999, 1000)}, (3, 1, 64_000), "with prompts"),
        (Server(), {"batches": [1]}, (3, 512), "under a load"),
    ],
)
def test_what_the_run_cannot_show_is_refused_with_the_run_that_would(
    server, recorded, setting, way_out
):
    with pytest.raises(MoeprofError, match=way_out):
        server.record(**recorded).predict(*setting)


def test_no_error_is_printed_for_a_k_that_no_cell_shows():
    result = Server().record().predict(6)
    assert result.cost_model.error_percent is None
    assert "left out" not in words(result)


def test_another_tree_has_a_step_time_and_no_rate():
    (tree,) = with_setup(conditions=((TREE, "top-4"),)).record().tracks
    tree = replace(tree, steps=replace(tree.steps, accept_len=tree.steps.k * 0.7))
    same, other = profile(tree).predict([3, 6]).predictions
    assert other.step_ms.value > same.step_ms.value
    assert (same.tok_s is None, other.tok_s is None) == (False, True)


def test_a_shape_that_contradicts_the_recording_is_refused():
    with pytest.raises(MoeprofError, match="--num-experts is 128, but the input says 64"):
        Server().record().predict(3, num_experts=128, top_k=4)


def test_the_line_from_one_run_is_that_of_the_step_that_requests_saw():
    (fit,) = Server().record().report().fits
    ks, batch = np.arange(7), np.array(BATCHES)
    true_ms = [np.average([Server().step_ms(k, b, 1450) for b in batch], weights=batch) for k in ks]
    assert fit.predicted
    assert fit.base_ms.value == pytest.approx(true_ms[0], rel=0.02)
    assert fit.curve[3].value == pytest.approx(true_ms[3], rel=0.01)
    slope = fit.per_draft_token_ms
    assert slope.low < np.polyfit(ks[1:], true_ms[1:], 1)[0] < slope.high
    assert fit.per_draft_token_by_phase["draft"] == pytest.approx(0.3, rel=0.03)
    assert sum(fit.per_draft_token_by_phase.values()) == pytest.approx(slope.value)


def test_on_another_gpu_only_the_time_spent_reading_changes():
    sizes = dict.fromkeys(
        ("attention_bytes", "kv_bytes_per_token", "head_bytes", "expert_bytes"), 1
    )
    recording = with_setup(**sizes, drafter_bytes=816_000_000).record()  # 0.2 ms a pass
    here, same, slower = (
        recording.predict(3, 4, gpu=gpu).predictions[0].step_ms for gpu in (None, "h200", "H100")
    )
    assert same == here
    assert slower.value - here.value == pytest.approx(0.6 * (4800 / 3350 - 1), rel=0.001)
    assert "have been checked" in words(recording.predict(3, gpu="B200"))


@pytest.mark.parametrize(
    ("ran_on", "gpu", "cause"),
    [
        ("NVIDIA H200", "Z9", "not a GPU that moeprof knows"),
        (None, "H100", "the input names none"),
        ("NVIDIA H200", "MI300X", "far more than their memory"),
        ("NVIDIA H200", "L40S", "far more than their memory"),
    ],
)
def test_a_gpu_that_cannot_be_predicted_is_refused(ran_on, gpu, cause):
    with pytest.raises(MoeprofError, match=cause):
        with_setup(gpu=ran_on).record(batches=[1]).predict(3, gpu=gpu)


def test_a_real_recording_gives_the_steps_of_real_servers_at_other_k(shared_data):
    recording = moeprof.load(shared_data / "production/trace.json.gz")
    verdict = one_run.judge(recording, shared_data / "production/other_k.csv")
    assert len(verdict.settings) == 24
    assert np.abs(verdict.errors).mean() < 0.07


def test_predictions_made_together_equal_those_made_one_by_one():
    recording = Server().record()
    together = recording.predict([0, 5], [2, 9], 1000, gpu="H100").predictions
    for each in together:
        (alone,) = recording.predict(each.k, each.batch, 1000, gpu="H100").predictions
        assert vars(each.step_ms) == pytest.approx(vars(alone.step_ms))


def test_a_prediction_that_the_host_paces_says_so():
    assert "waited for the host" in words(Server(host_ms=6.5).record().predict(5, 1))
    assert "waited for the host" not in words(Server().record().predict(5, 1))


def test_traffic_without_phases_says_nothing_of_a_far_longer_context():
    (own,) = Server().record().tracks
    unsplit = profile(replace(own, steps=own.steps.take(~own.steps.split)))
    assert unsplit.predict(3, 4, 1500).predictions[0].step_ms.value == pytest.approx(
        Server().step_ms(3, 4, 1500), rel=0.05
    )
    with pytest.raises(MoeprofError, match="Too few decode steps were sampled"):
        unsplit.predict(3, 4, 10_000)
