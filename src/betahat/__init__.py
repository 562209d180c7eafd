"""Linear regression and classification with R's answers, on data of any size.

    import betahat as bh

    data = bh.example("auto")                # or a data frame, a dict or a file's path
    fit = bh.ols("mpg ~ weight + year", data)
    print(fit)                               # the summary; fit.tidy() is its table
    fit.predict(data)                        # a fit keeps no rows, so pass them again

For one function, ask as in help(bh.ols).

Numbers       ols, robust, quantile, iv, glm, poisson, mixed, gam, knn_regression
Classes       logit, multinomial, ordinal, lda, qda, naive_bayes, knn
Penalties     ridge, lasso, elastic_net
By name       fit, spec
Data          example, source, split, model_matrix
Inference     anova, bootstrap, profile_intervals, confidence_region
Effects       means, marginal_effects, confounding
Checks        check, vif, drift
Choosing      evaluate, cross_validate, compare, select, selection_path, flexibility,
              learning_curve
Metrics       confusion, roc, roc_test, auc_by_class, calibration, log_loss, brier_score,
              regression_metrics
Simulation    simulate, simulate_errors, bias_variance
Output        plot (a module), table, report, save, load
Errors        BetahatError, BetahatWarning

betahat.sklearn has the models as scikit-learn estimators.
"""

import sys
from contextlib import suppress

import lazy_loader

# Polars needs this, which can no longer be imported once the main thread has ended.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, so commands start quickly.
_load, __dir__, _public = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # Shown `__all__`, help() would follow the overview with every function's whole docstring.
    if name == "__all__":
        caller = sys._getframe(1).f_globals.get("__spec__")  # `python -m` changes `__name__`
        if getattr(caller, "name", None) != "pydoc":
            return _public
    if name in _public:
        return _load(name)
    from betahat.base import habits, namespaces

    raise namespaces.not_in_module(__name__, name, _public, habits.FUNCTIONS)
