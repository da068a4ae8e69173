import math
import statistics
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchcrew as tc
from tests.metrics.reading import stored_rows
from tests.support.ranks import on_ranks
from torchcrew.metrics.journal import Journal
from torchcrew.metrics.merge import merge


def log_and_flush(directory, updates_by_rank):
    history = tc.History(directory)
    for metrics, options in updates_by_rank[tc.get_rank()]:
        history.update(metrics, **options)
    means = history.flush()
    return means, str(means), {name: history[name] for name in history}


def run(directory, *updates_by_rank):
    results = on_ranks(len(updates_by_rank), log_and_flush, directory, updates_by_rank)
    assert all(repr(result) == repr(results[0]) for result in results)
    return results[0]


def test_metrics_are_matched_by_name_and_not_by_position(tmp_path):
    means, line, _ = run(tmp_path, [({"a": 1, "b": 100}, {})], [({"b": 100, "a": 1, "c": 5}, {})])
    assert means == {"a": 1, "b": 100, "c": 5}
    assert line == "step 0  a=1  b=100  c=5"


def test_the_mean_is_weighted_and_the_spread_is_across_ranks(tmp_path):
    means, _, _ = run(tmp_path, [({"loss": 10}, {"weight": 1})], [({"loss": 0}, {"weight": 3})])
    assert means == {"loss": 2.5}
    expected = {"mean": 2.5, "min": 0, "max": 10, "std": 5, "weight": 4, "ranks": 2}
    assert stored_rows(tmp_path)[0]["metrics"] == {"loss": expected}


@pytest.mark.parametrize("stored", [True, False])
def test_ranks_may_log_at_different_steps_or_not_at_all(tmp_path, stored):
    means, _, by_step = run(
        tmp_path if stored else None,
        [],
        [({"x": 1}, {"step": 5}), ({"x": 2}, {"step": 3})],
        [({"x": 6}, {"step": 5})],
    )
    assert means == {"x": 3}
    assert list(by_step["x"].items()) == [(3, 2), (5, 3.5)]


def test_a_flush_of_nothing_writes_nothing(tmp_path):
    assert run(tmp_path / "run", [], []) == ({}, "no metrics since the last flush", {})
    assert not (tmp_path / "run").exists()


def test_a_value_of_weight_zero_counts_for_nothing_even_if_it_is_nan(tmp_path):
    empty = ({"x": math.nan, "y": 1}, {"weight": 0})
    assert run(tmp_path, [empty], [({"x": 4}, {})])[0] == {"x": 4}


def test_values_that_are_not_finite_are_kept_flagged_and_valid_json(tmp_path):
    means, line, by_step = run(
        tmp_path,
        [({"a": 1, "b": math.inf, "null": 2}, {})],
        [({"a": math.nan, "b": 1, "c": -math.inf}, {})],
    )
    assert math.isnan(means["a"]) and math.isnan(by_step["a"][0])
    assert (by_step["b"], by_step["c"], by_step["null"]) == ({0: math.inf}, {0: -math.inf}, {0: 2})
    assert "a=nan (not finite on rank 1)  b=inf (not finite on rank 0)  null=2" in line
    stored = stored_rows(tmp_path)[0]["metrics"]
    assert (stored["a"]["mean"], stored["a"]["nonfinite_ranks"]) == ("NaN", [1])
    assert (stored["b"]["max"], stored["b"]["min"]) == ("Infinity", 1)


def uneven_rounds():
    history = tc.History()
    for _ in range(2):
        for _ in range(2 + tc.get_rank()):
            history.update({"loss": tc.get_rank()})
        if tc.is_main():
            history.update({"accuracy": 1})
        history.flush()
    return history["loss"], history["accuracy"]


def test_a_flush_brings_the_ranks_back_to_one_step():
    loss, accuracy = on_ranks(2, uneven_rounds)[0]
    assert loss == {0: 0.5, 1: 0.5, 2: 1, 3: 0.5, 4: 0.5, 5: 1}
    assert list(accuracy) == [1, 4]


def count_collectives():
    history, counts = tc.History(), []
    history.flush()
    for steps, keys in ((200, 20), (2000, 50)):
        for _ in range(steps):
            metrics = {f"m{key}": 1.0 for key in range(keys)}
            history.update(metrics)
        counts.append(collectives_in(history.flush))
    return collectives_in(lambda: history.update({"x": torch.ones(())})), counts


def collectives_in(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def test_an_update_is_local_and_a_flush_is_a_fixed_number_of_collectives():
    for update, (small, large) in on_ranks(2, count_collectives):
        assert update == 0
        assert 0 < small == large <= 6


def evaluate(values):
    history = tc.History()
    loader = tc.shard(torch.utils.data.DataLoader(torch.tensor(values), batch_size=1))
    for batch in loader:
        everyone = loader.gather(batch)
        if tc.is_main():
            history.update({"score": everyone.mean()}, weight=len(everyone))
    return history.flush()["score"]


@pytest.mark.parametrize(("ranks", "values"), [(2, [1.0, 0, 0, 0, 0]), (3, [7.0])])
def test_padding_does_not_change_a_score(ranks, values):
    assert on_ranks(ranks, evaluate, values) == [pytest.approx(statistics.mean(values))] * ranks


ENTRY = st.tuples(
    st.integers(0, 3), st.sampled_from("abc"), st.floats(-1e6, 1e6), st.integers(1, 9)
)


def exact_mean(entries):
    return float(sum(Fraction(v) * w for *_, v, w in entries) / sum(w for *_, w in entries))


@given(st.lists(st.lists(ENTRY, max_size=12), min_size=1, max_size=4))
def test_merging_agrees_with_exact_arithmetic(ranks):
    journals = [Journal() for _ in ranks]
    for journal, entries in zip(journals, ranks, strict=True):
        for step, name, value, weight in entries:
            journal.update({name: value}, step, weight)
    rows, means = merge([journal.share()[0] for journal in journals])
    everything = [entry for entries in ranks for entry in entries]
    expected = {e[1]: exact_mean([o for o in everything if o[1] == e[1]]) for e in everything}
    assert means == pytest.approx(expected, abs=1e-8)
    cells = {(row.step, name): stat for row in rows for name, stat in row.metrics.items()}
    assert set(cells) == {entry[:2] for entry in everything}
    for cell, stat in cells.items():
        own = [exact_mean(m) for entries in ranks if (m := [e for e in entries if e[:2] == cell])]
        mean = exact_mean([entry for entry in everything if entry[:2] == cell])
        assert (stat.mean, stat.min, stat.max, stat.std, stat.ranks) == pytest.approx(
            (mean, min(own), max(own), statistics.pstdev(own), len(own)), abs=1e-8
        )
