"""Fits go into the maketables package's regression tables."""

import pytest
from support import mixed

import betahat as bh

maketables = pytest.importorskip("maketables")


@pytest.mark.parametrize("form", ["tex", "html", "docx"])
def test_fits_side_by_side(form):
    fits = [bh.fit(f"{response} ~ x + g", mixed()) for response in ("y", "b", "three")]
    keys = ["N", "r2", "adj_r2", "pseudo_r2", "ll", "aic", "bic"]
    made = maketables.ETable(fits, coef_fmt="b:.3f \n (se:.3f)", model_stats=keys).make(type=form)
    if form == "docx":
        made = " ".join(cell.text for row in made.tables[0].rows for cell in row.cells)
    text = made if isinstance(made, str) else made.as_raw_html()
    linear, binary, _ = fits
    figures = [linear.glance()["r_squared"][0], 1 - binary.deviance / binary.null_deviance]
    figures += [value for fit in fits for value in (*fit.coef, *fit.std_error)]
    for expected in ("400", "top/x", "three", *(f"{value:.3f}".rstrip("0") for value in figures)):
        assert expected in text
    assert binary.__maketables_stat__("r2") is None
