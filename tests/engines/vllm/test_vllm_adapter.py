import pickle
import sys
import threading
import time
from types import SimpleNamespace as Space

import pytest
import torch

import moeprof
from moeprof.engines.vllm import vllm_phases, vllm_requests
from moeprof.engines.vllm.vllm_steps import read_schedule
from moeprof.engines.vllm.worker import _open_recorder, attach
from moeprof.launch import settings
from moeprof.launch.output_folder import open_recorder
from moeprof.record import step_reader
from moeprof.record.hooks.methods import Hooks
from moeprof.record.step import Step
from tests.engines.miniatures import IDS, Clock, Part, named, one_layer_model, phases, python_calls
from tests.record.helpers import events, step_records, table_rows

LOCAL = "MoEPrepareAndFinalizeNoDPEPModular"
NAIVE = "MoEPrepareAndFinalizeNaiveDPEPModular"


def schedule(cached=(), new=(), k=2):
    """`cached` holds (tokens scheduled, drafts, tokens computed, tokens emitted) by request."""
    ids = [f"r{index}" for index in range(len(cached))]
    tokens = {id: row[0] for id, row in zip(ids, cached, strict=True)} | dict(enumerate(new))
    return Space(
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_spec_decode_tokens={
            id: [-1] * row[1] for id, row in zip(ids, cached, strict=True) if row[1]
        },
        scheduled_cached_reqs=Space(
            req_ids=ids,
            num_computed_tokens=[row[2] for row in cached],
            num_output_tokens=[row[3] for row in cached],
        ),
        scheduled_new_reqs=[Space(req_id=id, num_computed_tokens=0) for id in range(len(new))],
        num_spec_tokens_to_schedule=k,
    )


DECODE = schedule([(3, 2, 100, 9)])


def moe_runner(clock, prepare_finalize, fused):
    def forward_impl():
        if not fused:
            moe.router.select_experts()
        steps = (exchange.prepare, exchange.finalize) if fused else (impl._prepare, impl._finalize)
        steps[0](), clock.work(10)(), steps[1]()

    gathered = (None, None, None, torch.cat([IDS, IDS]), None)
    impl = Space(_prepare=clock.work(4, gathered), _finalize=clock.work(5))
    exchange = named(prepare_finalize, prepare=clock.work(4), finalize=clock.work(5))
    kernel = Space(impl=impl, prepare_finalize=exchange, is_monolithic=fused)
    moe = Part(
        lambda m: m._forward_impl(),
        _forward_impl=forward_impl,
        router=Space(select_experts=clock.work(2, (None, IDS))),
        routed_experts=Space(quant_method=Space(moe_kernel=kernel)),
        is_monolithic=fused,
        do_naive_dispatch_combine=False,
        expert_placement_strategy="linear",
        moe_config=Space(
            num_experts=8, num_local_experts=4, experts_per_token=2, ep_size=2, ep_rank=1
        ),
    )
    return moe


def make_worker(clock, prepare_finalize=LOCAL, fused=False):
    def sample_tokens(grammar):
        runner.sample(), runner.speculator.propose()
        return worker.output

    def warm_up():
        worker.execute_model(DECODE), worker.sample_tokens(None)

    experts = moe_runner(clock, prepare_finalize, fused)
    block = Part(lambda m: (m.gate(), m.experts()), gate=Part(clock.work(1)), experts=experts)
    model = one_layer_model(clock, block)
    model.compute_logits = clock.work(0.5)
    runner = Space(
        sample=lambda: (model.compute_logits(), clock.work(6)()),
        speculator=Space(propose=clock.work(8)),
    )
    sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor", "data", "pipeline")}
    worker = Space(
        device=torch.device("cpu"),
        rank=0,
        model_runner=runner,
        get_model=lambda: model,
        compile_or_warm_up_model=warm_up,
        execute_model=lambda output: model() and None if output.num_scheduled_tokens else Space(),
        sample_tokens=sample_tokens,
        execute_dummy_batch=model,
        shutdown=lambda: None,
        output=Space(sampled_token_ids=[[11, 12]]),
        vllm_config=Space(
            speculative_config=Space(num_speculative_tokens=2, method="eagle"),
            parallel_config=Space(world_size_across_dp=1, **sizes),
            compilation_config=Space(mode=0),
            model_config=Space(model="/home/someone/models/big", is_moe=True),
        ),
    )
    return worker


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", Space(__version__="9.9"))
    monkeypatch.setattr(vllm_phases, "_expert_peers", lambda: "0-1")
    return Clock()


@pytest.fixture
def serve(clock, tmp_path):
    """Attaches, warms up, runs `work` or else one decode step, and shuts down."""

    def run(worker, work=None, **options):
        attach(clock.recorder(tmp_path, **options), worker)
        worker.compile_or_warm_up_model()
        work() if work else step(worker)
        worker.shutdown()
        return step_records(tmp_path)

    return run


def step(worker, scheduled=DECODE):
    worker.execute_model(scheduled)
    return worker.sample_tokens(None)


@pytest.mark.parametrize(
    ("scheduled", "labels"),
    [
        (schedule([(3, 2, 100, 9)] * 2), ("decode", 2, 2, 100, None, None)),
        (schedule([(3, 2, 100, 9), (1, 0, 200, 1)]), ("decode", 2, 1, 150, None, None)),
        (schedule(new=[50]), ("prefill", 1, 0, 0, 50, 0)),
        (schedule([(1, 0, 511, 0)]), ("prefill", 1, 0, 511, 1, 0)),  # a prompt's last token
        (schedule([(80, 0, 0, 30)]), ("prefill", 1, 0, 0, 80, 0)),  # resumed after preemption
        (schedule([(3, 2, 100, 9)], new=[50]), ("mixed", 2, 1, 50, 50, 1)),
    ],
)
def test_a_schedule_gives_the_steps_labels(scheduled, labels):
    read_schedule(scheduled, step := Step(None, None, None, None, "decode", None, None))
    assert (
        step.kind,
        step.batch,
        step.k,
        step.context,
        step.prefill_tokens,
        step.decoding,
    ) == labels


@pytest.mark.parametrize("row", [(3, 2, 100, 9), (1, 0, 100, 9), (9, 0, 100, 0)], ids=str)
def test_an_unsampled_step_makes_few_calls_whatever_its_batch_and_no_hook_runs(clock, serve, row):
    def calls(batch):
        scheduled, worker.output = schedule([row] * batch), Space(sampled_token_ids=[[1]] * batch)
        step(worker, scheduled)
        return python_calls(lambda: step(worker, scheduled))

    worker, counts = make_worker(clock), []
    alone = calls(1)
    serve(worker, lambda: counts.extend(map(calls, (1, 256))), overhead_percent=0)
    assert counts[0] == counts[1] <= alone + 60


def test_a_sample_times_a_few_layers_and_they_stand_for_the_rest(clock, serve, tmp_path):
    def layer(mlp):
        return Part(lambda m: (m.self_attn(), m.mlp()), self_attn=Part(clock.work(3)), mlp=mlp)

    def block():
        experts = moe_runner(clock, NAIVE, False)
        return Part(lambda m: (m.gate(), m.experts()), gate=Part(clock.work(1)), experts=experts)

    worker = make_worker(clock)
    model = worker.get_model()
    model.layers = torch.nn.ModuleList(
        [layer(Part(clock.work(50))), *(layer(block()) for _ in range(30))]
    )
    model.run = lambda m: [each() for each in m.layers]
    records = serve(worker, lambda: [step(worker) for _ in range(30)], overhead_percent=0.1)
    samples = [record for record in records if record.phases_ms]
    moe = {"router": 90, "dispatch": 120, "experts": 300, "combine": 150}
    expected = {"attention": 93, **moe, "other": 50.5, "sample": 6, "draft": 8}
    assert [phases(record) for record in samples] == [pytest.approx(expected)] * len(samples)
    assert {(len(record.experts), len(record.collectives)) for record in samples} == {(5, 60)}
    assert len({record.experts[0].layer for record in samples}) > 5
    assert moeprof.load(tmp_path).tracks[0].attribution_ms["like other layers"] > 0


def test_requests_ride_from_the_scheduler_to_the_first_worker(clock, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_requests, "time", Space(time=lambda: clock.ns / 1e9))
    request = Space(request_id=0, arrival_time=0.0, num_prompt_tokens=50, num_output_tokens=0)
    scheduler = Space(requests={0: request}, _free_request=lambda request: None)
    plan = [
        schedule(new=[50]),
        DECODE,
        schedule([(3, 2, 9, 9)]),
        schedule(new=[52]),
        DECODE,
        schedule(),
    ]
    outputs = iter(
        [
            Space(**vars(each), preempted_req_ids={0} if at == 2 else None)
            for at, each in enumerate(plan)
        ]
    )
    scheduler.schedule = outputs.__next__
    vllm_requests.follow(scheduler)

    def work():
        for tokens, status in [
            (1, "RUNNING"),
            (2, "RUNNING"),
            (3, "PREEMPTED"),
            (4, "RUNNING"),
            (6, ""),
        ]:
            step(worker, pickle.loads(pickle.dumps(scheduler.schedule())))
            request.num_output_tokens, request.status = tokens, Space(name=status)
        scheduler._free_request(request)
        worker.execute_model(scheduler.schedule())

    serve(worker := make_worker(clock), work)  # every step, and the warm-up, takes 46.5 ms
    (row,) = table_rows(tmp_path, "requests")
    assert [*row.values()] == [0, 46_500, 93_000, 279_000, 50, 6, 1]
    assert [event["dur"] for event in events(tmp_path, "cause")] == [93_000]


def test_warm_up_is_no_step_and_a_local_kernel_is_all_experts(clock, serve):
    (record,) = serve(make_worker(clock))
    assert (record.k, record.configured_k, record.accepted, record.step_ms) == (2, 2, 1, 46.5)
    expected = {"attention": 3, "router": 3, "experts": 19, "other": 7.5, "sample": 6, "draft": 8}
    assert phases(record) == expected
    (count,) = record.experts  # ids 5, 6 and 7 are this rank's
    assert (count.distinct, count.tokens) == (3, 3)


@pytest.mark.parametrize(("kernel", "tokens"), [("DeepEPLLPrepareAndFinalize", None), (NAIVE, 6)])
def test_an_exchange_is_dispatch_and_combine(clock, serve, kernel, tokens):
    (record,) = serve(make_worker(clock, kernel))
    assert phases(record).items() >= {"dispatch": 4, "experts": 10, "combine": 5}.items()
    assert [(c.phase, c.group) for c in record.collectives] == [
        ("dispatch", "0-1"),
        ("combine", "0-1"),
    ]
    assert (record.experts and record.experts[0].tokens) == tokens


def test_fused_routing_is_unmeasured_and_the_report_says_why(clock, serve, tmp_path):
    (record,) = serve(make_worker(clock, "MoEPrepareAndFinalizeNaiveDPEPMonolithic", fused=True))
    assert phases(record).items() >= {"dispatch": 4, "experts": 10, "combine": 5}.items()
    (track,) = moeprof.load(tmp_path).tracks
    assert "fused" in track.unmeasured["router"]
    assert (track.setup.model, track.setup.engine_version) == ("big", "9.9")


def test_between_piecewise_graphs_attention_is_timed_by_its_core(clock, serve, monkeypatch):
    worker, capturing = make_worker(clock), [False]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    worker.device, worker.vllm_config.compilation_config.mode = torch.device("cuda"), 3
    attention = worker.get_model().layers[0].self_attn
    attention.core = Part(None, impl=Space(forward=clock.work(9)))
    worker.execute_model = lambda scheduled: attention.core.impl.forward()
    eager, captured = serve(worker, lambda: (step(worker), capturing.insert(0, True), step(worker)))
    assert (phases(eager)["attention"], phases(captured).get("attention")) == (9, None)


def test_accepted_counts_reach_their_step_from_another_thread_later(clock, serve):
    class Pending:
        def __init__(self, emitted):
            self.get = Space(sampled_token_ids=emitted)

        def get_output(self):
            return self.get

    def work():
        outputs = []
        for emitted in ([[1, 2, 3]], [[1]], [[1, 2]]):
            worker.output = Pending(emitted)
            outputs.append(step(worker))
        reader = threading.Thread(target=lambda: [output.get_output() for output in outputs[:2]])
        reader.start(), reader.join()

    worker, get_output = make_worker(clock), Pending.get_output
    assert [record.accepted for record in serve(worker, work)] == [2, 0, None]
    assert Pending.get_output is get_output


def test_a_step_waits_to_learn_when_its_tokens_were_read(clock, tmp_path):
    class Pending:
        def get_output(self):
            return Space(sampled_token_ids=[[1]])

    worker, undrafted = make_worker(clock), schedule([(1, 0, 100, 9)], k=0)
    attach(rec := moeprof.Recorder(tmp_path, clock="host", overhead_percent=0), worker)
    worker.compile_or_warm_up_model()
    outputs = []
    for worker.output in (Pending(), Pending(), None):  # a pipeline's early stage has no output
        outputs.append(step(worker, undrafted))
    rec._collector.catch_up()
    for output in outputs[:2]:
        time.sleep(0.02)
        output.get_output()
    worker.shutdown()
    first, second, third = (each.output_delay_ms for each in step_records(tmp_path))
    assert (first > 19, second > 39, third) == (True, True, None)


def test_a_rank_that_gets_no_tokens_soon_stops_waiting_for_them(clock, tmp_path, monkeypatch):
    worker = make_worker(clock)
    worker.output = None
    attach(rec := moeprof.Recorder(tmp_path, clock="host", overhead_percent=0), worker)
    worker.compile_or_warm_up_model()
    for hold_s in (0, 3600):
        monkeypatch.setattr(step_reader, "HOLD_S", hold_s)
        step(worker), step(worker)
        rec._collector.catch_up()
    assert len(step_records(tmp_path)) == 3  # the last waits for the next one's start
    worker.shutdown()


def test_adaptive_verification_is_recorded_with_the_k_that_ran(clock, serve):
    worker = make_worker(clock)
    worker.model_runner.adaptive_verification = object()
    batch = Space(num_draft_tokens=1, num_reqs=1)
    worker.model_runner.execute_model_state = Space(input_batch=batch)
    (record,) = serve(worker)
    assert (record.k, record.configured_k) == (1, 2)


def use_ngram_gpu(worker, clock, state):
    worker.vllm_config.speculative_config.method = "ngram_gpu"
    runner = worker.model_runner
    del runner.speculator
    runner._sample, runner.propose_draft_token_ids = clock.work(6), clock.work(8)
    runner.execute_model_state = state
    worker.sample_tokens = lambda grammar: worker.output
    return worker


@pytest.mark.parametrize("k", [0, 1, 2])
def test_ngram_gpu_is_recorded_with_the_drafts_that_the_v1_runner_kept(clock, serve, k):
    state = Space(scheduler_output=schedule([(k + 1, k, 100, 9)]))
    (record,) = serve(use_ngram_gpu(make_worker(clock), clock, state))
    assert (record.kind, record.k, record.configured_k) == ("decode", k, 2)


def test_ngram_gpu_records_no_step_whose_drafts_it_cannot_read(clock, serve, caplog):
    worker = use_ngram_gpu(make_worker(clock), clock, Space())
    assert serve(worker, lambda: (step(worker), step(worker))) == []
    assert caplog.text.count("scheduler_output") == 1


def test_rays_replicas_of_one_server_are_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.OUTPUT, str(tmp_path))
    for server, replica in [(1766, 0), (1767, 1), (1766, 1), (1767, 0)]:
        parallel = Space(
            tensor_parallel_size=1,
            pipeline_parallel_size=1,
            data_parallel_rank=replica,
            data_parallel_size=2,
            data_parallel_size_local=2,
            distributed_executor_backend="ray",
        )
        config = Space(parallel_config=parallel, instance_id=f"{server}_dp{replica}")
        worker = Space(device="cpu", rank=0, vllm_config=config)
        with _open_recorder(worker, open_recorder) as rec, rec.step(k=0, batch=server):
            pass
    runs = {}
    for track in moeprof.load(tmp_path).tracks:
        runs.setdefault(track.run, set()).add((track.steps.batch[0], track.rank))
    assert sorted(map(sorted, runs.values())) == [[(id, 0), (id, 1)] for id in (1766, 1767)]


def test_a_wait_is_in_no_step_and_an_idle_replica_keeps_count(clock, serve):
    def work():
        step(worker), clock.work(2)(), step(worker)
        worker.execute_model(schedule()), clock.work(20)(), worker.execute_dummy_batch()

    worker = make_worker(clock)
    found = [(record.seq, record.kind, record.step_ms) for record in serve(worker, work)]
    assert found == [(0, "decode", 48.5), (1, "decode", 46.5), (2, "unknown", 32)]


def test_a_missing_method_is_logged_once_and_its_phase_is_unmeasured(
    clock, serve, tmp_path, caplog
):
    worker = make_worker(clock)
    moe = worker.get_model().layers[0].mlp.experts
    moe.router, moe._forward_impl = named("Router"), clock.work(10)
    records = serve(worker, lambda: (step(worker), step(worker)))
    assert [phases(record)["experts"] for record in records] == [10, 10]
    (track,) = moeprof.load(tmp_path).tracks
    assert track.unmeasured["router"] == "this version of vLLM has no Router.select_experts"
    assert caplog.text.count("select_experts") == 1


def test_the_report_says_which_phase_holds_a_lost_one(clock, serve, tmp_path):
    worker = make_worker(clock, NAIVE)
    moe = worker.get_model().layers[0].mlp.experts
    impl = moe.routed_experts.quant_method.moe_kernel.impl
    prepare = vars(impl).pop("_prepare")
    moe._forward_impl = lambda: (prepare(), clock.work(10)(), impl._finalize())
    (record,) = serve(worker)
    assert (phases(record)["experts"], phases(record)["combine"]) == (14, 5)
    (warning,) = moeprof.load(tmp_path).warnings
    assert "Not measured: dispatch" in warning
    assert "counts as `experts`" in warning


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("moe_kernel", "dispatch"),
        ("do_naive_dispatch_combine", "dispatch"),
        ("is_monolithic", "router"),
    ],
)
def test_a_missing_attribute_is_not_taken_for_a_no(clock, serve, tmp_path, caplog, name, lost):
    worker = make_worker(clock)
    moe = worker.get_model().layers[0].mlp.experts
    delattr(moe.routed_experts.quant_method if name == "moe_kernel" else moe, name)
    (record,) = serve(worker)
    assert (phases(record).get(lost), record.experts) == (None, None)
    profile = moeprof.load(tmp_path)
    assert name in profile.tracks[0].unmeasured[lost]
    assert "counts as `experts`" in profile.warnings[0]
    assert caplog.text.count(name) == 1


def test_a_method_that_has_no_kernel_loses_nothing(clock, serve, caplog):
    worker = make_worker(clock)
    worker.get_model().layers[0].mlp.experts.routed_experts.quant_method.moe_kernel = None
    (record,) = serve(worker)
    assert (phases(record)["experts"], record.experts[0].tokens, caplog.text) == (19, 3, "")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda moe, clock: delattr(moe.moe_config, "ep_rank"),
        lambda moe, clock: setattr(moe.router, "select_experts", clock.work(2, Space())),
    ],
    ids=["at the start", "in a step"],
)
def test_a_fault_in_counting_leaves_the_phases(clock, serve, tmp_path, spoil):
    worker = make_worker(clock)
    spoil(worker.get_model().layers[0].mlp.experts, clock)
    _, record = serve(worker, lambda: (step(worker), step(worker)))
    assert phases(record).items() >= {"attention": 3, "router": 3, "experts": 19}.items()
    assert record.experts is None
    (warning,) = moeprof.load(tmp_path).warnings
    assert "counting of vLLM's experts is off" in warning


def test_a_schedule_of_an_unknown_shape_stops_the_recording_only(clock, serve, tmp_path, caplog):
    worker = make_worker(clock)
    strange = Space(num_scheduled_tokens={"r": 1})
    outputs = []
    assert serve(worker, lambda: outputs.extend(step(worker, strange) for _ in range(2))) == []
    assert outputs == [worker.output] * 2
    assert "total_num_scheduled_tokens" in (tmp_path / "trace.json").read_text()
    assert caplog.text.count("is off after") == 1


def test_the_servers_exception_passes_through_and_its_step_is_dropped(clock, serve, caplog):
    def work():
        attention.run, run = (lambda m: 1 / 0), attention.run
        with pytest.raises(ZeroDivisionError):
            step(worker)
        attention.run = run
        step(worker)

    worker = make_worker(clock)
    attention = worker.get_model().layers[0].self_attn
    before = dict(vars(worker))
    assert [record.step_ms for record in serve(worker, work)] == [46.5]
    assert vars(worker) == before
    assert caplog.text == ""


def test_patched_methods_compile_into_one_graph(clock, tmp_path):
    class Group:
        def double(self, values):
            return 2 * values

    class Layer(torch.nn.Module):
        def forward(self, values):
            return self.twice(self.group.double(Group().double(values)))

        def twice(self, values):
            return 2 * values

    layer = Layer()
    layer.group = Group()
    with clock.recorder(tmp_path) as rec, rec.step(k=0):
        hooks = Hooks(rec, "vLLM")
        hooks.span(Group, "double", "collective")
        hooks.span(layer.group, "double", "dispatch")
        hooks.span(layer, "twice", "experts")
        compiled = torch.compile(layer, backend="eager", fullgraph=True)
        assert compiled(IDS).equal(8 * IDS)
        rec.tracker.hooks.disconnect()
        with torch._dynamo.config.patch(error_on_recompile=True):  # hooks that were traced stay
            assert compiled(IDS).equal(8 * IDS)
    assert "twice" not in vars(layer)
