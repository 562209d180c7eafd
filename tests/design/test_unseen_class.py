"""A class that a fit never saw is refused, with advice that works."""

import pytest

import betahat as bh
from betahat.base.errors import UnseenLevelError


@pytest.mark.parametrize("unseen", [None, "error"])
@pytest.mark.parametrize("options", [{}, {"lump": 2}])
def test_no_option_is_said_to_score_a_new_class(options, unseen):
    fit = bh.lda("y ~ x", {"x": [1, 2, 3, 7, 8, 9], "y": list("aaabbb")}, **options)
    with pytest.raises(UnseenLevelError, match=r"unseen level 'c' .* leave such rows out\.$"):
        bh.evaluate(fit, {"x": [1, 2], "y": ["a", "c"]}, unseen=unseen)
