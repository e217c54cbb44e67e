from collections import Counter

import pytest

import moeprof
from moeprof.record.budget import Budget
from moeprof.record.sampler import MAX_SHAPES, Sampler

STEP_MS, STEPS_A_MINUTE = 5.0, 12_000


class Server:
    """Steps of 5 ms, whose samples cost `cost_ms`, and whose marks cost 0.03%."""

    def __init__(self, percent=0.1, every=None, cost_ms=1.5):
        self.budget = Budget(percent)
        self.sampler, self.cost_ms = Sampler(self.budget, every), cost_ms

    def run(self, batches, band=lambda number: 0):
        """The numbers of the steps that were chosen."""
        chosen = []
        for number, batch in enumerate(batches):
            shape = self.sampler.shape((batch, band(number)))
            if self.sampler.choose(shape):
                self.budget.spent_in_steps_ms += self.cost_ms
                self.sampler.learn(shape, STEP_MS, self.cost_ms)
                chosen.append(number)
            self.budget.earn(STEP_MS, 0.0003 * STEP_MS, 0)
        return chosen

    def percent(self, batches, **options):
        samples_ms = len(self.run(batches, **options)) * self.cost_ms
        return 0.03 + 100 * samples_ms / (len(batches) * STEP_MS)


@pytest.mark.parametrize(("percent", "cost_ms"), [(0.1, 0.24), (0.1, 1.5), (1.0, 1.5)])
def test_a_steady_load_spends_a_third_of_the_budget(percent, cost_ms):
    server = Server(percent, cost_ms=cost_ms)
    server.run([1] * STEPS_A_MINUTE)
    assert server.percent([1] * 100_000) - 0.03 == pytest.approx(percent / 3, rel=0.25)


def test_ever_new_shapes_cost_half_a_percent_at_first_and_the_budget_in_each_later_minute():
    server = Server()
    minutes = [
        server.percent([1 + n // 50 % 60 for n in range(STEPS_A_MINUTE)], band=lambda n, m=m: m)
        for m in range(5)
    ]
    assert 0.3 < minutes[0] <= 0.5
    assert 0.05 < max(minutes[1:]) <= 0.1


def test_new_batch_sizes_get_samples_at_once_long_after_the_start():
    server = Server()
    for minute in range(6):
        server.run([1 + n // 50 % 30 for n in range(STEPS_A_MINUTE)], band=lambda n, m=minute: m)
    server.cost_ms = 10  # with the building of a twin
    later = [size for size in range(40, 48) for _ in range(140)]
    assert {later[number] for number in server.run(later)} == set(range(40, 48))


def test_batch_sizes_that_come_back_much_later_get_samples_at_once():
    server, sizes = Server(), range(40, 48)
    server.run([size for size in sizes for _ in range(140)])
    server.run([1] * 10 * STEPS_A_MINUTE)
    server.cost_ms = 10
    later = [size for size in sizes for _ in range(140)]
    assert {later[number] for number in server.run(later)} == set(sizes)


def test_each_run_of_a_sweep_has_samples_of_its_own(tmp_path):
    with moeprof.Recorder(tmp_path / "trace.json", clock="host") as rec:
        for _ in range(3):
            for _ in range(60):
                with rec.step(k=2, batch=1):
                    for layer in range(20):  # too many spans for every step to be sampled
                        with rec.span("experts", layer=layer):
                            pass
            rec.new_run()
    assert [track.steps.split.any() for track in moeprof.load(rec.path).tracks] == [True] * 3


def test_a_rare_shape_gets_samples_and_keeps_unsampled_steps():
    batches = [2 if number % 500 == 7 else 1 for number in range(5000)]
    rare = [number for number in Server(cost_ms=0.2).run(batches) if batches[number] == 2]
    assert rare[0] == 7
    assert 3 <= len(rare) <= 6


@pytest.mark.parametrize("period", [2, 5, 20, 30, 32])
def test_every_place_in_a_period_is_sampled_about_as_often(period):
    places = Counter(number % period for number in Server(every=20).run([1] * (period * 2000)))
    assert len(places) == period
    assert 60 < min(places.values()) <= max(places.values()) < 145


@pytest.mark.parametrize("sizes", [1, 60])
def test_ranks_with_unequal_costs_still_share_most_of_their_samples(sizes):
    batches = [n // 50 % sizes for n in range(60_000)]
    dear, cheap = (set(Server(cost_ms=ms).run(batches, lambda n: n // 9000)) for ms in (1.8, 1.4))
    assert len(dear & cheap) > 0.5 * len(dear)


def test_one_stall_buys_no_burst_of_samples():
    server = Server()
    server.run([1] * 100)
    shape = server.sampler.shape((1, 0))
    usual = shape.probability
    server.sampler.learn(shape, 5000.0, server.cost_ms)
    assert shape.probability < 1.5 * usual


def test_no_budget_samples_nothing_and_every_step_samples_all():
    assert Server(0).run([1] * 50) == []
    assert Server(every=1).run([1] * 500) == list(range(500))


def test_endless_shapes_take_bounded_memory():
    sampler = Server().sampler
    assert len({id(sampler.shape((key, 0))) for key in range(3 * MAX_SHAPES)}) == MAX_SHAPES + 1


def test_timing_that_costs_in_bursts_leaves_no_more_for_samples_than_an_even_cost():
    def earned_ms(marks_ms):
        budget = Budget(0.1)
        budget.earn(60_000, 0, 0)
        budget.spent_in_steps_ms = 1000
        before_ms = budget.credit_ms
        for each_ms in marks_ms:
            budget.earn(1000, each_ms, 0)
        return budget.credit_ms - before_ms

    assert earned_ms([0.5] * 10) == pytest.approx(10 * (0.8 - 0.5))
    assert earned_ms([5] + [0] * 9) == pytest.approx(10 * (0.8 - 0.5))
    # Samples keep their least share meanwhile, and a debt is at most a minute's allowance.
    assert earned_ms([5000] + [0] * 9) == pytest.approx(10 * 0.25)
    assert earned_ms([5000] + [0] * 200) == pytest.approx(0.25 + 200 * 0.8 - 60)
