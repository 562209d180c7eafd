"""`bh.split` is disjoint, exhaustive, balanced, and blind to how rows are stored."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.sources import as_source, with_columns


def table(n, seed=0):
    rng = np.random.default_rng(seed)
    site = rng.integers(0, 60, n)
    return pl.DataFrame(
        {
            "id": np.arange(n),
            "y": rng.lognormal(size=n).round(6),
            "k": rng.choice(np.array(["a", "b", "c", None]), n, p=[0.8, 0.1, 0.05, 0.05]).tolist(),
            "site": site,
            "sick": site % 5 == 0,
        }
    )


def rows(source):
    return with_columns(source, {})


@pytest.mark.parametrize("seed", range(12))
def test_each_class_keeps_its_share_to_within_a_row(seed):
    rng = np.random.default_rng(seed)
    n, share = int(10 ** rng.uniform(1.3, 5.2)), float(rng.uniform(0.05, 0.9))
    frame = table(n, seed)
    train, test = map(rows, bh.split(frame, share, stratify="k", rng=seed))
    assert sorted([*train["id"], *test["id"]]) == list(range(n))
    assert len(test) == round(share * n)
    held = dict(test["k"].value_counts().rows())
    assert all(
        abs(held.get(k, 0) - share * size) < 1 for k, size in frame["k"].value_counts().rows()
    )


@pytest.mark.parametrize("how", [{}, {"stratify": "k"}, {"stratify": "y"}, {"groups": "site"}])
def test_the_split_is_the_same_however_rows_are_stored(how, tmp_path):
    frame = table(900)
    frame.write_csv(tmp_path / "all.csv")
    for number, part in enumerate(frame.iter_slices(250)):
        part.write_parquet(tmp_path / f"{number}.parquet", row_group_size=70)
    expected = rows(bh.split(frame, **how)[1])["id"].to_list()
    stream = frame.to_arrow().to_reader(33)
    for data in (
        frame.to_pandas(),
        frame.lazy(),
        stream,
        *(tmp_path / "all.csv", tmp_path / "*.parquet"),
    ):
        test = bh.split(data, **how)[1]
        assert rows(test)["id"].to_list() == rows(test)["id"].to_list() == expected
    assert rows(bh.split(frame, rng=1, **how)[1])["id"].to_list() != expected


def test_every_row_is_equally_likely_to_be_held_out():
    frame, times = table(24), np.zeros(24)
    for seed in range(300):
        times[rows(bh.split(frame, rng=seed)[1])["id"]] += 1
    assert abs(times - 75).max() < 30  # four standard deviations


def test_a_measurement_is_stratified_by_its_deciles():
    frame = table(2000)
    held = rows(bh.split(frame, stratify="y")[1])["y"]
    assert (
        np.histogram(held, np.quantile(frame["y"], np.linspace(0, 1, 11)))[0].tolist() == [50] * 10
    )


@pytest.mark.parametrize("seed", range(4))
def test_groups_stay_whole_and_classes_near_their_share(seed):
    frame = table(3000, seed)
    train, test = map(rows, bh.split(frame, groups="site", stratify="sick", rng=seed))
    assert len(train) + len(test) == 3000
    assert not set(train["site"]) & set(test["site"])
    assert abs(len(test) - 750) < 70
    assert abs(test["sick"].sum() - frame["sick"].sum() / 4) < 35


def test_strata_of_one_group_each_still_give_the_share():
    frame = table(1200).with_columns(site=pl.col("id") % 12, k=pl.col("id") % 12)
    assert len(rows(bh.split(frame, groups="site", stratify="k")[1])) == 300


def test_training_rows_can_be_split_again_with_the_same_seed():
    train, test = bh.split(table(4000))
    inner, validation = (set(rows(part)["id"]) for part in bh.split(train))
    assert (len(inner), len(validation)) == (2250, 750)
    assert inner | validation | set(rows(test)["id"]) == set(range(4000))


def test_a_query_whose_order_changes_is_still_split_in_two():
    query = table(400).lazy().map_batches(lambda rows: rows.sample(fraction=1, shuffle=True))
    train, test = map(rows, bh.split(query))
    assert sorted([*train["id"], *test["id"]]) == list(range(400))


def test_a_declared_order_survives():
    frame = table(50).cast({"k": pl.Enum(["c", "b", "a"])})
    with as_source(bh.split(frame)[0]).open(["k"]) as train:
        assert (train.fields["k"].declared, train.fields["k"].ordered) == (("c", "b", "a"), True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": 25}, "test must be"),
        ({"test": 1e-6}, "leaves no test rows"),
        ({"stratify": "kk"}, "no column 'kk'"),
        ({"stratify": "name"}, "too many to stratify"),
        ({"groups": "one"}, "only one group"),
        ({"groups": "k", "stratify": "k"}, "cannot be both"),
        ({"seed": 1}, "no option 'seed'"),
    ],
)
def test_an_impossible_split_is_refused(options, message):
    frame = table(1500).with_columns(name=pl.format("n{}", "id"), one=1)
    with pytest.raises(bh.BetahatError, match=message):
        bh.split(frame, **options)


def test_groups_are_split_alike_however_their_ids_are_stored():
    ids = np.arange(-100, 500) // 2
    forms = [ids, ids.astype(float), ids.astype(np.int16), ids.astype(str).tolist()]
    frames = (pl.DataFrame({"id": range(600), "site": form}) for form in forms)
    first, *others = (rows(bh.split(frame, groups="site")[1])["id"].to_list() for frame in frames)
    assert len(first) == 150
    assert all(other == first for other in others)
