"""Random formulas over every function are refused in words, or fit, predict and are saved.

Set BETAHAT_FUZZ to a number of examples for a longer run.
"""

import datetime
import random
import re

import numpy as np
import pytest
from support import fuzz_examples

import betahat as bh
from betahat.formula import ABSORBING
from betahat.formula.functions import FUNCTIONS

N = 40
_rng = np.random.default_rng(0)
ROWS = {
    "y": _rng.normal(size=N),
    "x": _rng.uniform(0.1, 3, N),
    "gappy": np.where(np.arange(N) % 7 == 0, np.nan, _rng.normal(size=N)),
    "k": np.arange(N) % 4,
    "g": [None if row == 5 else "abc"[row % 3] for row in range(N)],
    "digits": [["1", "2.5", "10", "none", "7"][row % 5] for row in range(N)],
    "flag": _rng.random(N) < 0.5,
    "z": _rng.normal(size=N),
    "site": _rng.integers(0, 8, N),
    "day": [datetime.date(2024, 1, 1) + datetime.timedelta(11 * row) for row in range(N)],
}

# N stands for a number, L for a label, B for a condition, V for a list and F for a function;
# T for a term, S for a smooth, R for a random term, E for its effects and G for its groups;
# X for an endogenous term and Z for an instrument.
GRAMMAR = {
    "N": "log(N); sqrt(abs(N)); exp(N); sign(N); round(N, 1); floor(N); (N + N); (N * N); (N / N); "
    "(N^2); (N %% N); (N %/% 2); -N; pmin(N, N); pmax(N, N, na.rm=TRUE); ifelse(B, N, N); "
    "ifelse(B, NA, N); as.numeric(L); as.integer(N); as.numeric(B); (N - mean(N)); median(N); "
    "(N / sd(N)); quantile(N, 0.3); max(N); center(N); scale(N); month(day); weekday(day); "
    "F(N); F(x / 4); F(x / 4); (N - min(N)); (N / var(N)); year(day); quarter(day); hour(day)",
    "L": "C(N); factor(L); C(L, ref='b'); C(L, sum); relevel(L, 2); cut(N, 3); cut(N, V); "
    "cut(N, quantile(N), include.lowest=TRUE); interaction(L, L); as.character(N); "
    "as.character(L); ifelse(B, L, L); ifelse(B, 'u', NA); factor(L, levels=V); C(B); "
    "factor(N, levels=1:2, labels=c('p', 'q')); cut(N, 2, labels=FALSE); lower(L); as.factor(N); "
    "C(L, contr.poly); C(k, poly)",
    "B": "(N > N); (N == N); (L == 'a'); (L != L); (B & B); (B | B); (!B); is.na(N); is.na(L); "
    "(L %in% V); (N %in% V); (day > '2024-06-01'); (N <= N); (N >= 1); (N < pi); (B & FALSE)",
    "T": "I(N); I(N); L; L; I(B); poly(N, 2); ns(N, df=2); bs(N, df=4); I(N):L; L * L; offset(N)",
    "S": "s(x); s(z, k=4); s(N); s(N, 5); s(N, k=3); s(z, k=5, by=L); s(x, k=4, by=N); s(z):L; "
    "g + s(x, k=4, by=g); s(N, k=5, cyclic=TRUE); s(x, cyclic=TRUE, Boundary.knots=V); S + S; "
    "S + R; S * L; x + s(x) - x",
    "R": "(1 | G); (1 | G); (E | G); (E | G); (E || G); (0 + E | G); (1 | G) + (E | G)",
    "E": "x; z; I(N); L; T; x + L; z - 1",
    "G": "site; site; site; g; k; digits; day; gappy; g:flag; site/flag; C(site); k + g",
    "X": "z; z; z + gappy; I(z + N); z:L; T",
    "Z": "site; C(site); site + day; T; T + T; site * L",
}
LEAVES = {
    "N": ["x", "x", "gappy", "gappy", "k", "k", "day", "2", "0", "pi", "NA"],
    "L": ["g", "g", "digits", "flag", "'a'"],
    "B": ["flag", "flag", "TRUE", "(x > 1)"],
    "V": ["c('a', 'b')", "0:3", "c(-Inf, 1, Inf)", "seq(0, 3, 1.5)", "c(1, NA)"],
    "F": [
        "log2",
        "log10",
        "log1p",
        "expm1",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "ceiling",
        "trunc",
        "as.double",
    ],
}


def written(kind, depth, rng):
    if kind in "NLB" and rng.random() < 0.05:
        kind = rng.choice("NLB")  # a slip of type
    if kind in "VF" or (kind in "NLB" and rng.random() > depth / 3):
        return rng.choice(LEAVES[kind])
    rule = rng.choice(GRAMMAR[kind].split("; "))
    return re.sub(r"\b[NLBVFTSREGXZ]\b", lambda found: written(found[0], depth - 1, rng), rule)


RESPONSES = {
    "ols": ["y", "y", "y + N"],
    "logit": ["flag", "B", "cbind(k, 3 - k)", "cbind(k, flag)", "cbind(abs(round(N)), k)"],
    "poisson": ["k", "abs(round(N))"],
    "multinomial": ["g", "L"],
    "ridge": ["y", "flag", "cbind(k, 2)"],
    "quantile": ["y", "k", "y + N"],
    "mixed": ["y", "y", "y + N", "flag", "k", "cbind(k, 3 - k)"],
    "gam": ["y", "y", "y + N", "flag", "k", "cbind(k, 3 - k)"],
    "iv": ["y", "y + N"],
}
FAMILIES = {"flag": "binomial", "cbind(k, 3 - k)": "binomial", "k": "poisson"}
OWN_TERMS = {"mixed": "R", "gam": "S"}


def random_model(seed):
    rng = random.Random(seed)
    model = rng.choice(["ols", "ols", "ols", "logit", *RESPONSES])
    response = re.sub("[NLB]", lambda m: written(m[0], 2, rng), rng.choice(RESPONSES[model]))
    terms = " + ".join(written("T", 4, rng) for _ in range(rng.choice([1, 1, 2])))
    effects = rng.choice([""] * 6 + [" | g", " | k:flag + digits"] * (model in ABSORBING))
    options = rng.choice([{}, {}, {}, {"impute": True}, {"impute": True, "lump": 9}])
    options |= {"model": model} | ({"penalty": 0.1} if model == "ridge" else {})
    if model in OWN_TERMS:
        terms = f"{rng.choice([terms, '1', '0', 'x'])} + {written(OWN_TERMS[model], 3, rng)}"
        options["family"] = FAMILIES.get(response, "gaussian")
    if model == "iv":
        terms = rng.choice([terms, "1", "0", "x"])
        effects += f" | {written('X', 3, rng)} ~ {written('Z', 3, rng)}"
    return f"{response} ~ {terms}{effects}", options


def scores(fit, rows, unseen):
    predict = getattr(fit, "predict_proba", fit.predict)
    return predict(rows, unseen=unseen)


def check_model(formula, options, path):
    try:
        fit = bh.fit(formula, ROWS, **options)
    except bh.BetahatError:
        return False
    assert fit.formula in str(fit)
    unseen = None if "lump" in options else "missing"  # which would blank the pooled rows
    if fit.model == "ols":
        residuals = fit.residuals(ROWS, unseen=unseen)
        assert np.nansum(residuals**2) >= fit.deviance * (1 - 1e-6) - 1e-9
    predicted = scores(fit, ROWS, unseen)
    assert np.count_nonzero(~np.isnan(predicted.reshape(N, -1)[:, 0])) >= fit.nobs
    path.unlink(missing_ok=True)
    bh.save(fit, path)
    # What was learned is replayed, so a row's prediction does not depend on its company.
    again = scores(bh.load(path), {name: column[4:8] for name, column in ROWS.items()}, unseen)
    np.testing.assert_allclose(again, predicted[4:8], rtol=1e-6, atol=1e-6)
    return True


def test_the_grammar_has_every_function():
    words = re.findall(r"[\w.]+|%\S*%|[=!<>]=|\S", str([GRAMMAR, LEAVES, RESPONSES]))
    assert not FUNCTIONS.keys() - words


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_a_random_formula_is_refused_or_gives_a_sound_fit(tmp_path):
    n_fitted, n_tried = 0, fuzz_examples(200)
    for seed in range(n_tried):
        formula, options = random_model(seed)
        try:
            n_fitted += check_model(formula, options, tmp_path / "model.json")
        except Exception as error:
            error.add_note(f"{formula} {options}")
            raise
    assert n_fitted > n_tried / 3


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_curves_of_one_row_each_start_from_finite_penalties():
    with pytest.raises(bh.BetahatError, match="Separation"):
        bh.gam("cbind(k, 3 - k) ~ s(z, k=5, by=C(gappy))", ROWS, "binomial")
