import betahat as bh
from betahat.reports.slider import Slider


def test_weighted_counts_are_rounded_for_reading():
    curve = bh.roc([0, 0, 1, 1], [0.1, 0.7, 0.2, 0.9], weights=[1, 2, 4, 5])
    slider = Slider.of(curve, 0.5)
    counts = [slider.stops[slider.start][key] for key in ("tn", "fp", "fn", "tp")]
    assert counts == ["0.333", "0.667", "1.33", "1.67"]  # the weights, at a mean of one
