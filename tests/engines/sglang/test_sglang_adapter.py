import sys
import time
from types import SimpleNamespace as Space

import pytest

import moeprof
from moeprof.engines.sglang import engine as sglang_engine
from moeprof.engines.sglang import scheduler as sglang_scheduler
from moeprof.engines.sglang import sglang_phases
from moeprof.engines.sglang.sglang_steps import BatchReader
from moeprof.record.step import Step
from tests.engines.miniatures import IDS, Clock, Part, named, one_layer_model, phases, python_calls
from tests.record.helpers import step_records

TARGET = {"attention": 3, "router": 3, "experts": 19, "other": 7}


def batch(mode="DECODE", lengths=(100, 200), peer_prefills=False):
    return Space(
        forward_mode=Space(name=mode),
        reqs=[Space(origin_input_ids=[0] * (length - 9), output_ids=[0] * 9) for length in lengths],
        is_extend_in_batch=peer_prefills,
        decoding_reqs=[None] if mode == "MIXED" else None,
        extend_num_tokens=41,
    )


def result(**fields):
    return Space(num_correct_drafts_per_req_cpu=None, speculative_num_draft_tokens=None, **fields)


def make_scheduler(clock, dispatcher=None, choice=None):
    def target_forward(batch, is_verify=False):
        model()
        if not is_verify:
            runner.sample()
        return result()

    def run_batch(batch):
        return (scheduler.draft_worker or target).forward_batch_generation(batch)

    def process_batch_result(batch, result):
        if scheduler.draft_worker:
            result.num_correct_drafts_per_req_cpu = [3, 1]

    experts = Part(
        lambda m: (m.dispatcher.dispatch(), m.run_moe_core(), m.dispatcher.combine()),
        dispatcher=dispatcher
        or named("StandardDispatcher", dispatch=clock.work(4), combine=clock.work(5)),
        run_moe_core=clock.work(10),
        quant_method=None,
        top_k=3,
        num_local_experts=8,
        num_fused_shared_experts=1,
        moe_ep_size=1,
        moe_ep_rank=0,
    )
    block = Part(
        lambda m: (m.gate(), m.topk(), m.experts()),
        gate=Part(clock.work(1)),
        topk=Part(clock.work(2, choice or Space(topk_ids=IDS))),
        experts=experts,
    )
    model = one_layer_model(clock, block)
    runner = Space(model=model, sample=clock.work(6))
    target = Space(model_runner=runner, forward_batch_generation=target_forward)
    scheduler = Space(
        tp_worker=target,
        draft_worker=None,
        spec_algorithm=Space(name="EAGLE", is_none=lambda: scheduler.draft_worker is None),
        server_args=Space(model_path="org/model"),
        run_batch=run_batch,
        process_batch_result=process_batch_result,
        on_idle=lambda: None,
        _add_request_to_queue=lambda req: None,
        run_event_loop=lambda work: work(),
    )
    return scheduler


def speculate(scheduler, clock, before, after, **attributes):
    """Gives the scheduler a worker that runs `before`, verifies for 6 ms, and runs `after`."""

    def forward(batch):
        before(worker)
        output = scheduler.tp_worker.forward_batch_generation(batch, is_verify=True)
        batch.forward_mode = Space(name="TARGET_VERIFY")
        clock.work(6)(), after(worker)
        return output

    worker = Space(forward_batch_generation=forward, speculative_num_draft_tokens=4, **attributes)
    scheduler.draft_worker = worker
    return scheduler


@pytest.fixture
def clock(monkeypatch):
    sizes = dict.fromkeys(("tp_size", "pp_size", "attn_dp_size", "moe_ep_size"), 1)
    monkeypatch.setitem(sys.modules, "sglang", Space(__version__="9.9"))
    monkeypatch.setattr(
        sglang_scheduler, "_parallel", lambda: Space(tp_group=None, tp_rank=0, pp_rank=0, **sizes)
    )
    monkeypatch.setattr(sglang_phases, "peers", lambda group: "")
    return Clock()


@pytest.fixture
def serve(clock, tmp_path):
    def run(scheduler, work=None, **options):
        def one_step():
            scheduler.process_batch_result(None, scheduler.run_batch(batch()))

        sglang_scheduler.attach(clock.recorder(tmp_path, **options), scheduler)
        scheduler.tp_worker.forward_batch_generation(batch())  # a warm-up, outside the loop
        scheduler.run_event_loop(work or one_step)
        return step_records(tmp_path)

    return run


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        (batch(), ("decode", 2, 150, None, None)),
        (batch(peer_prefills=True), ("mixed", 2, 150, 0, 2)),
        (batch("EXTEND", peer_prefills=True), ("prefill", 2, 150, 41, 0)),
        (batch("MIXED"), ("mixed", 2, 150, 40, 1)),
        (batch("DLLM_EXTEND"), ("unknown", 2, 150, None, None)),
        (batch("IDLE", lengths=()), ("unknown", None, None, None, None)),
    ],
)
def test_a_batch_gives_the_steps_labels(given, labels):
    BatchReader().read(given, step := Step(None, None, None, None, "decode", None, None))
    assert (step.kind, step.batch, step.context, step.prefill_tokens, step.decoding) == labels


def test_an_unsampled_step_makes_few_calls_whatever_its_batch_and_no_hook_runs(clock, serve):
    def calls(size):
        scheduler.run_batch(batch(lengths=[50] * size))
        given = batch(lengths=[50] * size)
        return python_calls(
            lambda: scheduler.process_batch_result(given, scheduler.run_batch(given))
        )

    scheduler, counts = speculate(make_scheduler(clock), clock, clock.work(1), clock.work(1)), []
    scheduler.draft_worker._update_ngram_corpus = None
    scheduler.draft_worker._prepare_for_speculative_decoding = None
    alone = calls(1)
    serve(scheduler, lambda: counts.extend(map(calls, (1, 256))), overhead_percent=0)
    assert counts[1] <= counts[0] <= alone + 60


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
def test_a_step_waits_to_learn_when_its_tokens_were_sent(clock, tmp_path, mode):
    def overlapped():
        results = [scheduler.run_batch(batch(mode)) for _ in range(2)]
        rec._collector.catch_up()
        time.sleep(0.02)
        scheduler.process_batch_result(None, results[0])

    scheduler = make_scheduler(clock)
    rec = moeprof.Recorder(tmp_path, clock="host", overhead_percent=0)
    sglang_scheduler.attach(rec, scheduler)
    scheduler.run_event_loop(overlapped)
    sent, unsent = step_records(tmp_path)
    assert (sent.output_delay_ms > 19, sent.accepted, unsent.output_delay_ms) == (True, None, None)


def test_without_speculation_a_fused_shared_expert_is_not_counted(clock, serve, tmp_path):
    (record,) = serve(make_scheduler(clock))
    assert (record.k, record.speculating, phases(record)) == (0, False, TARGET | {"sample": 6})
    assert record.experts[0].tokens == 5
    (track,) = moeprof.load(tmp_path).tracks
    assert (track.setup.num_experts, track.setup.top_k, track.setup.model) == (7, 2, "org/model")
    assert track.unmeasured["draft"] == "speculation is off"


def test_eagle_drafts_before_and_after_it_verifies(clock, serve, tmp_path):
    drafter = Space(
        draft=clock.work(8),
        _draft_extend_for_decode=clock.work(9),
        _draft_extend_for_prefill=clock.work(1),
    )
    before, after = lambda w: drafter.draft(), lambda w: drafter._draft_extend_for_decode()
    (record,) = serve(speculate(make_scheduler(clock), clock, before, after, draft_worker=drafter))
    assert phases(record) == TARGET | {"sample": 6, "draft": 17}
    assert (record.kind, record.k) == ("decode", 3)
    assert moeprof.load(tmp_path).tracks[0].accepted_by_position == {3: (1, 0.5, 0.5)}


def test_ngram_drafting_includes_the_update_of_its_corpus(clock, serve):
    methods = {
        "_prepare_for_speculative_decoding": clock.work(2),
        "_update_ngram_corpus": clock.work(1),
    }
    calls = lambda w: w._prepare_for_speculative_decoding(), lambda w: w._update_ngram_corpus()
    (record,) = serve(speculate(make_scheduler(clock), clock, *calls, **methods))
    assert phases(record) == TARGET | {"sample": 6, "draft": 3}


def test_another_drafter_is_split_at_the_targets_pass_with_the_width_it_picks(
    clock, serve, tmp_path
):
    def before(worker):
        worker.speculative_num_draft_tokens = 8
        clock.work(11)()

    (record,) = serve(speculate(make_scheduler(clock), clock, before, clock.work(1)))
    assert (record.k, phases(record)) == (7, TARGET | {"sample": 7, "draft": 11})
    assert "before the target's forward pass" in moeprof.load(tmp_path).warnings[0]


@pytest.mark.parametrize(
    ("mode", "ragged", "k"),
    [("compact", True, None), ("compact", False, 3), ("cap-accept", True, 3)],
)
def test_k_is_unknown_where_the_device_trims_the_drafts(
    clock, serve, tmp_path, monkeypatch, mode, ragged, k
):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", mode)
    scheduler = speculate(make_scheduler(clock), clock, clock.work(1), clock.work(1))
    scheduler.spec_algorithm.supports_ragged_verify = lambda: ragged
    (record,) = serve(scheduler)
    assert (record.k, record.configured_k, record.accepted) == (k, 3, 4)
    warnings = moeprof.load(tmp_path).report().to_dict()["warnings"]
    assert any("SGLANG_RAGGED_VERIFY_MODE" in text for text in warnings) == (k is None)


def test_an_exchange_in_two_halves_is_one_call(clock, serve):
    halves = {f"{name}_{half}": clock.work(2) for name in ("dispatch", "combine") for half in "ab"}
    deepep = named("DeepEPDispatcher", **halves)
    deepep.dispatch = lambda: (deepep.dispatch_a(), deepep.dispatch_b())
    deepep.combine = lambda: (deepep.combine_a(), deepep.combine_b())
    (record,) = serve(make_scheduler(clock, deepep))
    assert [(c.phase, c.duration_ms) for c in record.collectives] == [
        ("dispatch", 4),
        ("combine", 4),
    ]
    assert (phases(record)["experts"], record.experts) == (10, None)


def test_routing_in_the_experts_kernel_is_said(clock, serve, tmp_path):
    serve(make_scheduler(clock, choice=named("BypassedTopKOutput")))
    assert "fused into the experts' kernel" in moeprof.load(tmp_path).warnings[0]


@pytest.mark.parametrize("name", ["num_local_experts", "moe_ep_rank"])
def test_a_fault_in_counting_leaves_the_phases(clock, serve, tmp_path, name):
    scheduler = make_scheduler(clock)
    delattr(scheduler.tp_worker.model_runner.model.layers[0].mlp.experts, name)
    _, record = serve(scheduler, lambda: [scheduler.run_batch(batch()) for _ in range(2)])
    assert (phases(record), record.experts) == (TARGET | {"sample": 6}, None)
    (warning,) = moeprof.load(tmp_path).warnings
    assert "counting of SGLang's experts is off" in warning


def test_the_report_says_which_phase_holds_a_lost_one(clock, serve, tmp_path):
    scheduler = make_scheduler(clock)
    experts = scheduler.tp_worker.model_runner.model.layers[0].mlp.experts
    experts.run = vars(experts).pop("run_moe_core")
    (record,) = serve(scheduler)
    assert (phases(record).get("experts"), phases(record)["other"]) == (None, 17)
    (warning,) = moeprof.load(tmp_path).warnings
    assert "Not measured: experts" in warning
    assert "counts as `other`" in warning


def test_idle_time_is_in_no_step_and_a_failed_step_is_dropped(clock, serve):
    def work():
        scheduler.run_batch(batch()), clock.work(2)(), scheduler.run_batch(batch())
        scheduler.on_idle(), clock.work(50)()
        scheduler.tp_worker.model_runner.sample = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            scheduler.run_batch(batch())

    scheduler = make_scheduler(clock)
    assert [record.step_ms for record in serve(scheduler, work)] == [40, 38]


def test_the_last_steps_are_on_disk_when_the_engine_kills_its_schedulers(tmp_path):
    class Engine:
        def shutdown(self):
            return len(step_records(tmp_path / "trace.json"))

    sglang_engine.install(Space(Engine=Engine))
    with moeprof.Recorder(tmp_path / "trace.json") as rec:  # its first write is a period away
        for _ in range(3):
            with rec.step(k=0, batch=1):
                pass
        rec.waiting()
        assert Engine().shutdown() == 3
