"""What is typed from habit gets our spelling, and every spelling that is given works."""

import ast
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from matplotlib import pyplot

import betahat as bh
import betahat.sklearn
from betahat.base import habits
from betahat.models.registry import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

rng = np.random.default_rng(0)
x, z, noise = rng.normal(size=(3, 120))
x += z
GROUP = np.arange(120) % 6
DATA = {
    "x": x,
    "z": z,
    "y": x + GROUP + noise,
    "g": np.array(list("abcdef"))[GROUP],
    "w": rng.uniform(1, 2, 120),
    "k": rng.integers(1, 3, 120),
    "n": rng.integers(0, 4, 120),
    "yes": (x + 2 * noise > 0) * 1,
    "year": np.arange(120),
}
CLASSIFIERS = ("logit", "lda", "qda", "naive_bayes", "knn")
FORMULAS = {
    **dict.fromkeys(MODELS, "y ~ x + z"),
    **dict.fromkeys(CLASSIFIERS, "yes ~ x + z"),
    **dict.fromkeys(("poisson", "ordinal", "multinomial"), "n ~ x + z"),
    "mixed": "y ~ x + (1 | g)",
    "gam": "y ~ x + s(z)",
    "iv": "y ~ w | x ~ z",
}
OWNERS = {
    **{name: f"bh.{name}({formula!r}, data)" for name, formula in FORMULAS.items()},
    "by": "bh.ols('y ~ x', data, by='g')",
    "logit by": "bh.logit('yes ~ x', data, by='k')",
    "quantiles": "bh.quantile('y ~ x', data, tau=[0.3, 0.6])",
    "logistic lasso": "bh.lasso('yes ~ x + z', data, family='binomial', penalty=0.01)",
    "logistic mixed": "bh.mixed('yes ~ x + (1 | g)', data, family='binomial')",
    "absorbed": "bh.ols('y ~ x | g', data)",
    "test": "ols.test('x')",
    "means": "bh.means(bh.ols('y ~ g', data), data, 'g')",
    "effects": "bh.marginal_effects(ols, data)",
    "bootstrap": "bh.bootstrap(ols, data, replicates=50)",
    "checks": "bh.check(ols, data)",
    "evaluation": "bh.evaluate(logit, data)",
    "cross-validation": "bh.cross_validate('y ~ x', data)",
    "comparison": "bh.compare('yes ~ x', data, ['logit', 'lda'])",
    "flexibility": "bh.flexibility('yes ~ x', data, 'knn', k=[1, 5])",
    "selection": "bh.select('y ~ x + z', data)",
    "roc": "bh.roc(truth, score)",
    "confusion": "bh.confusion(truth, predicted)",
}
OLS, LOGIT = bh.ols("y ~ x + g", DATA), bh.logit("yes ~ x", DATA)
NAMES = {"bh": bh, "data": DATA, "ols": OLS, "logit": LOGIT, "fit": OLS, "y": DATA["y"]}
NAMES |= {"X": np.c_[x, z], "truth": DATA["yes"], "score": x, "predicted": (x > 0) * 1}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def run(code, **names):
    exec(code, NAMES | names)


@cache
def owner(name):
    return eval(OWNERS[name], dict(NAMES))


def message(code, **names):
    with pytest.raises((AttributeError, ImportError, bh.BetahatError)) as caught:
        run(code, **names)
    return str(caught.value)


def spellings(text):
    return re.findall("`(.+?)`", text)


def typed(table):
    return [name for names in table for name in names.split()]


@pytest.mark.parametrize(
    ("habit", "way_forward"),
    [
        ("bh.lm", "bh.ols("),
        ("bh.OLS", "bh.ols("),
        ("bh.glmer", "family='binomial'"),
        ("bh.train_test_split", "bh.split("),
        ("bh.confint", "fit.tidy("),
        ("bh.lassso", "Did you mean 'lasso'"),
        ("from betahat import lm", "bh.ols("),
        ("from betahat.sklearn import LassoCV", "Lasso()"),
        ("from betahat.plot import qqplot", "diagnostics"),
        ("bh.plot(ols)", "bh.plot.diagnostics(fit, data)"),
        ("bh.plot.residuals(ols)", "bh.plot.diagnostics(fit, data)"),
        ("bh.ols(y, X)", "{'y': y, 'X': X}"),
        ("bh.lasso(X, y)", "{'y': y, 'X': X}"),
        ("bh.ols(data, 'y ~ x')", "Swap"),
        ("bh.ols('example:auto', 'mpg ~ weight')", "Swap"),
        ("bh.cross_validate(data, 'y ~ x')", "Swap"),
        ("bh.select(ols, data)", "fit.formula"),
        ("bh.select(ols)", "fit.formula"),
        ("bh.ols(data, 'y~x')", "Swap"),
        ("bh.evaluate(data, ols)", "needs a fitted model"),
        ("bh.split(X, y)", "bh.split(data)"),
        ("bh.roc(logit, data)", "bh.evaluate(fit, data)"),
        ("bh.cross_validate(bh.sklearn.Ridge(), X, y)", "model="),
        ("bh.select('y ~ x', data, k=2)", "criterion="),
        ("ols.summary(alpha=0.1)", "fit.tidy(level=0.95)"),
        ("ols.predict(data, 'confidence')", "name any option"),
        ("bh.ols('y ~ x')", "ols(formula, data)"),
        ("bh.glm('yes ~ x', 'binomial', data)", "family="),
        ("bh.plot.diagnostics(ols)", "keeps no rows"),
        ("bh.evaluate(ols, X, y)", "evaluate(fit, data)"),
        ("ols.predict()", "keeps no rows"),
        ("ols.residuals()", "residuals(data)"),
        ("ols.fit()", "fitted already"),
        ("ols.params", "fit.coef"),
        ("ols.pvalues", "fit.tidy()['p_value']"),
        ("ols.tvalues", "['statistic']"),
        ("ols.bse", "['std_error']"),
        ("ols.conf_int()", "conf_low"),
        ("ols.resid", "fit.residuals(data)"),
        ("ols.fittedvalues", "fit.predict(data)"),
        ("ols.rsquared", "fit.r_squared"),
        ("ols.predict_proba(data)", "bh.logit"),
        ("ols.score(X, y)", "bh.evaluate"),
        ("ols.get_influence()", "cooks_d"),
        ("ols.nonsense", "dir(fit)"),
        ("logit.fittedvalues", "predict_proba"),
        ("logit.prsquared", "null_deviance"),
        ("logit.classes_", "fit.classes"),
        ("bh.lasso('y ~ x', data).pvalues", "no standard errors"),
        ("bh.knn('yes ~ x', data, k=3).coef_", "no coefficients"),
        ("ols.test('x').pvalue", "result."),
        ("bh.roc(truth, score).fpr", "result.curve()"),
        ("ols.predict(data, interval='confidence')", "predict_interval"),
        ("ols.predict(newdata=data)", "data="),
        ("ols.predict_interval(data, alpha=0.05)", "level=0.95"),
        ("ols.tidy(conf_int=True)", "always there"),
        ("logit.predict(data, type='response')", "predict_proba"),
        ("bh.ols('y ~ x', data, cov_type='HC3')", "vcov='HC3'"),
        ("bh.ols('y ~ x', data, subset=y > 0)", "where="),
        ("bh.ols('y ~ x', data, groups='g')", "cluster='g'"),
        ("bh.mixed('y ~ x', data, groups='g')", "(1 | g)"),
        ("bh.poisson('n ~ x', data, exposure='w')", "offset(log(w))"),
        ("bh.lasso('y ~ x', data, alpha=1)", "penalty="),
        ("bh.logit('yes ~ x', data, C=1)", "bh.ridge"),
        ("bh.knn('yes ~ x', data, n_neighbors=3)", "k=5"),
        ("bh.fit('yes ~ x', data, 'knn', n_neighbors=3)", "k=5"),
        ("bh.split(data, random_state=1)", "rng=1"),
        ("bh.split(X, y, test_size=0.2)", "test=0.25"),
        ("bh.ols('y ~ x', data, random_state=1)", "nothing here is random"),
        ("bh.cross_validate('y ~ x', data, cv=5)", "folds=10"),
        ("bh.cross_validate('y ~ x', data, 'ols', random_state=5)", "rng=1"),
        ("bh.cross_validate('y ~ x', data, scoring='r2')", "every metric"),
        ("bh.anova(ols, typ=2)", "kind='II'"),
        ("bh.bootstrap(ols, data, R=100)", "replicates="),
    ],
)
def test_a_habit_gets_a_way_forward(habit, way_forward):
    said = message(habit)
    assert way_forward in said
    assert len(said) < 330


@pytest.mark.parametrize(
    ("module", "table"),
    [(bh, habits.FUNCTIONS), (bh.plot, habits.PLOTS), (betahat.sklearn, habits.ESTIMATORS)],
    ids=["betahat", "plot", "sklearn"],
)
def test_the_spellings_for_a_module_work(module, table, tmp_path):
    assert not {*typed(table)} & {*module.__all__}
    estimators = {name: getattr(betahat.sklearn, name) for name in betahat.sklearn.__all__}
    (path := tmp_path / "rows.csv").write_text("x\n1\n")
    for text in table.values():
        for code in spellings(text):
            run(code, path=path.with_suffix(".json") if "save" in code else path, **estimators)


@pytest.mark.parametrize("name", OWNERS)
def test_the_spellings_for_an_attribute_work(name, tmp_path):
    it = owner(name)
    lacking = [habit for habit in typed(habits.ATTRIBUTES) if habit not in dir(it)]
    said = {message(f"it.{habit}", it=it) for habit in lacking}
    assert not any("Did you mean" in text for text in said)
    codes = {code for text in said for code in spellings(text)}
    assert codes
    for code in codes:
        run(code, fit=it, result=it, path=tmp_path / "fit.json")


def keyword_spellings(function, *args):
    codes = set()
    for habit in {*typed(habits.KEYWORDS)} - {*inspect.signature(function).parameters}:
        with pytest.raises(bh.BetahatError, match=f"has no option '{habit}'") as caught:
            function(*args, **{habit: 1})
        codes.update(spellings(str(caught.value)))
    return codes - {"data=", "priors=", "positive="}  # given without a value


@pytest.mark.parametrize("name", MODELS)
def test_the_keywords_for_a_model_work(name):
    for code in keyword_spellings(getattr(bh, name)):
        run(code if code.startswith("bh.") else f"bh.{name}({FORMULAS[name]!r}, data, {code})")


@pytest.mark.parametrize("name", [name for name in OWNERS if name in MODELS or "logistic" in name])
def test_the_keywords_for_predictions_work(name):
    for code in keyword_spellings((fit := owner(name)).predict, DATA):
        run(code if code.startswith(("bh.", "fit.")) else f"fit.predict(data, {code})", fit=fit)


def test_every_keyword_named_is_one_that_the_function_takes():
    functions = [getattr(module, name) for module in (bh, bh.plot) for name in module.__all__]
    n_named = 0
    for function in filter(inspect.isfunction, functions):
        parameters = inspect.signature(function).parameters
        if all(own.kind is not own.VAR_KEYWORD for own in parameters.values()):
            for code in keyword_spellings(function):
                with suppress(AttributeError):  # a whole call, and not a keyword
                    call = ast.parse(f"f({code}{'0' * code.endswith('=')})", mode="eval").body
                    assert {own.arg for own in call.keywords} <= {*parameters}
                    n_named += len(call.keywords)
    assert n_named > 100


@pytest.mark.parametrize("table", [habits.FUNCTIONS, habits.ATTRIBUTES, habits.KEYWORDS])
def test_no_name_has_two_rows(table):
    assert len(typed(table)) == len({*typed(table)})


def test_every_function_named_in_a_hint_exists():
    for path in re.findall(r"\bbh\.[\w.]*\w", inspect.getsource(habits)):
        run(path)


def test_hints_are_not_aliases_and_leave_python_alone():
    assert not hasattr(bh, "lm")
    assert not hasattr(OLS, "params")
    assert pickle.loads(pickle.dumps(OLS)).terms == OLS.terms
    run("from betahat import *\nfrom betahat import sklearn\nlasso")


def test_python_adds_no_guess_of_its_own():
    with pytest.raises(AttributeError) as caught:
        OLS.pvalues  # noqa: B018
    assert caught.value.name is None


def test_a_fault_of_the_data_is_not_blamed_on_the_call():
    assert "wieght" in message("bh.ols('mpg ~ wieght', 'example:auto')")


def test_help_is_a_short_overview_of_every_name():
    text = pydoc.render_doc(bh, renderer=pydoc.plaintext)
    assert len(text.splitlines()) < 80
    assert {*bh.__all__} <= {*re.findall(r"\w+", bh.__doc__)}


def test_pydoc_from_the_shell_is_as_short():
    text = subprocess.check_output([sys.executable, "-m", "pydoc", "betahat"], text=True)
    assert "help(bh.ols)" in text
    assert len(text.splitlines()) < 80


@pytest.mark.parametrize("name", ["test", "vcov"])
def test_several_quantiles_point_to_one_for_what_only_one_has(name):
    fits = bh.quantile("mpg ~ weight", "example:auto", tau=[0.25, 0.5])
    assert f"fits[0.25].{name}" in message(f"fits.{name}", fits=fits)


@pytest.mark.parametrize("model", ["gam", "mixed"])
def test_an_option_that_is_refused_is_not_offered(model):
    assert "sampling_weights" not in message(f"bh.{model}('y ~ x', data, nonsense=1)")
    assert model not in message("bh.knn('yes ~ x', data, sampling_weights='w')")
    assert "would bias" in message(f"bh.{model}('y ~ x', data, sampling_weights='w')")


@pytest.mark.parametrize("module", [bh, bh.plot, betahat.sklearn])
def test_a_module_completes_only_public_names(module):
    assert dir(module) == sorted(module.__all__)


@pytest.mark.parametrize("name", OWNERS)
def test_a_result_completes_only_public_names(name):
    names = dir(owner(name))
    assert "summary" in names
    assert len(names) == len({*names})
    assert not [x for x in names if x.startswith("_") or x in ("tidy_columns", "facts", "of")]


@pytest.mark.parametrize(
    "code", ["coef['x']", "coef[['x', 'z']]", "std_error['x']", "vcov['x', 'x']"]
)
def test_an_array_indexed_by_name_points_to_the_term(code):
    fit = bh.ols("z ~ x", DATA)
    with pytest.raises(IndexError, match=r"Use fit\['x'\]"):
        eval(f"fit.{code}")
    assert fit["x"]["estimate"] == fit.coef[fit.terms.index("x")]


def test_those_arrays_are_ordinary_otherwise():
    fit = bh.ols("z ~ x", DATA)
    coef = fit.coef
    derived = [coef[1:], np.exp(coef), fit.vcov @ coef, pickle.loads(pickle.dumps(coef))]
    assert {*map(type, derived)} == {np.ndarray}
    assert {*map(type, [coef[0], coef.sum(), coef @ coef, coef.mean(), *coef])} == {np.float64}
    assert repr(coef) == repr(np.array(coef.tolist()))
    with pytest.raises(IndexError, match="out of bounds"):
        coef[2]


@pytest.mark.parametrize("search", [bh.select, bh.selection_path])
def test_the_method_of_regsubsets_is_the_direction(search):
    with pytest.raises(
        TypeError, match=f"{search.__name__} has no option 'method'. Use `?direction="
    ):
        search("y ~ x + z", DATA, method="forward")
