"""Our spelling of what users of R, statsmodels and scikit-learn type from habit.

These are hints for errors, never aliases. Each row has the foreign names, then hints, of which the
first that holds is given. A hint holds if its owner has all that the code in it uses (a `keyword=`,
a `fit.attribute`, a `fit.tidy()["column"]`) and all that stands before any "?": the name of a
function, model or class, or a model's part. With "|" between them, one of several will do.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

Table: TypeAlias = Mapping[str, str | tuple[str, ...]]

_PICK = "GroupedFit|QuantileFits? It holds several fits. Pick one, as in fits['a'] or fits[0.5]."
_NO_TESTS = (_PICK, "Fit? It has no standard errors. For those, use bh.ols, bh.logit or bh.glm.")
_SCORE = (_PICK, "Fit? Score its predictions with `bh.evaluate(fit, data)`.")
_ABSORBED = "effects? Intervals need the fixed effects as terms, as in 'y ~ x + C(g)'."
_NO_ROWS = "A fit keeps no rows, so pass them again:"
_IN_FORMULA = "formula=? Write it in the formula, as in"
_UNPENALIZED = "formula= ols|logit|glm|poisson? For a penalty, use bh.ridge or bh.lasso."

FUNCTIONS: Table = {
    "lm OLS LinearRegression lsfit": "Use `bh.ols('y ~ x', data)`.",
    "WLS wls": "Use `bh.ols('y ~ x', data, weights='w')`.",
    "aov": "Use `bh.anova(bh.ols('y ~ g', data))`.",
    "lm_robust vcovHC vcovCL coeftest": "Use `bh.ols('y ~ x', data, vcov='HC3')`, or cluster=.",
    "feols felm plm PanelOLS": "Put fixed effects after a bar: `bh.ols('y ~ x | g', data)`.",
    "Logit logistic logistic_regression LogisticRegression": "Use `bh.logit('yes ~ x', data)`.",
    "probit Probit": "Use `bh.glm('yes ~ x', data, family='binomial', link='probit')`.",
    "GLM families family binomial gaussian Gamma": (
        "Name the family as text: `bh.glm('yes ~ x', data, family='binomial')`."
    ),
    "glm_nb negbin negativebinomial NegativeBinomial": (
        "Use `bh.glm('n ~ x', data, family='negative_binomial')`."
    ),
    "Poisson PoissonRegressor": "Use `bh.poisson('n ~ x', data)`.",
    "multinom mnlogit MNLogit": "Use `bh.multinomial('g ~ x', data)`.",
    "polr clm OrderedModel": "Use `bh.ordinal('n ~ x', data)`.",
    "lmer lme mixedlm MixedLM": "Use `bh.mixed('y ~ x + (1 | g)', data)`.",
    "glmer glmmTMB": "Use `bh.mixed('yes ~ x + (1 | g)', data, family='binomial')`.",
    "GLMGam LinearGAM smooth_spline loess lowess": "For a smooth, use `bh.gam('y ~ s(x)', data)`.",
    "rlm RLM HuberRegressor": "Use `bh.robust('y ~ x', data)`.",
    "rq quantreg QuantReg QuantileRegressor": "Use `bh.quantile('y ~ x', data, tau=0.5)`.",
    "ivreg IV2SLS": "Use `bh.iv('y ~ w | x ~ z', data)`, where z is the instrument for x.",
    "svyglm svydesign": "Use `bh.ols('y ~ x', data, sampling_weights='w')`, with any strata=.",
    "glmnet cv_glmnet Lasso LassoCV Ridge RidgeCV ElasticNet ElasticNetCV": (
        "Use `bh.lasso('y ~ x + z', data)`, bh.ridge or bh.elastic_net. Each tunes its penalty."
    ),
    "LDA LinearDiscriminantAnalysis": "Use `bh.lda('g ~ x', data)`.",
    "QDA QuadraticDiscriminantAnalysis": "Use `bh.qda('g ~ x', data)`.",
    "naiveBayes GaussianNB": "Use `bh.naive_bayes('g ~ x', data)`.",
    "KNeighborsClassifier": "Use `bh.knn('g ~ x', data, k=5)`.",
    "KNeighborsRegressor": "Use `bh.knn_regression('y ~ x', data, k=5)`.",
    "sklearn Pipeline make_pipeline": "For scikit-learn's interface, `import betahat.sklearn`.",
    "api smf": "Every model is at the top level, as in `bh.ols('y ~ x', data)`.",
    "add_constant": "A formula has an intercept already: `bh.ols('y ~ x', data)`.",
    "poly bs ns PolynomialFeatures StandardScaler": (
        "Transforms go in the formula: `bh.ols('y ~ poly(x, 2) + ns(z, 3) + scale(w)', data)`."
    ),
    "dmatrix dmatrices get_dummies OneHotEncoder": (
        "Formulas code text columns themselves. To see how, use `bh.model_matrix('y ~ g', data)`."
    ),
    "summary summarize": "Use `print(fit)`.",
    "tidy coef coefficients": "Use `fit.tidy()`.",
    "glance AIC BIC logLik": "Use `fit.glance()`.",
    "confint": "Use `fit.tidy(level=0.95)`; after logit or glm, R's are bh.profile_intervals.",
    "predict fitted": "Use `fit.predict(data)`.",
    "resid residuals": "Use `fit.residuals(data)`.",
    "augment hatvalues rstandard rstudent cooks_distance": "Use `fit.augment(data)`.",
    "Anova anova_lm drop1 lrtest waldtest": "Use `bh.anova(fit, data=data)`, or nested fits.",
    "linearHypothesis": "Use `fit.test('x = 0')`.",
    "variance_inflation_factor": "Use `bh.vif(fit)`.",
    "bptest het_breuschpagan durbin_watson": "To check the assumptions, use `bh.check(fit, data)`.",
    "emmeans lsmeans TukeyHSD pairwise_tukeyhsd": "Use `bh.means(fit, data, 'g').pairs()`.",
    "margins avg_slopes": "Use `bh.marginal_effects(fit, data)`.",
    "stargazer modelsummary etable summary_col": "Use `bh.table([fit])`, with any number of fits.",
    "step stepAIC stepwise RFE SequentialFeatureSelector": "Use `bh.select('y ~ x + z', data)`.",
    "regsubsets leaps": (
        "Use `bh.select('y ~ x + z', data, direction='exhaustive')`, or selection_path in its "
        "place for the best model of every size."
    ),
    "train_test_split initial_split": "Use `train, test = bh.split(data, test=0.25)`.",
    "cv cv_glm cross_val_score cross_val_predict KFold LeaveOneOut": (
        "Use `bh.cross_validate('y ~ x', data, folds=10)`."
    ),
    "GridSearchCV validation_curve": "Use `bh.flexibility('g ~ x', data, 'knn', k=[1, 5, 25])`.",
    "pairs pairplot scatter_matrix": "Use `bh.plot.pairs('y ~ x + z', data)`.",
    "boot": "Use `bh.bootstrap(fit, data)`.",
    "confusion_matrix confusionMatrix classification_report accuracy_score precision_score "
    "recall_score f1_score": "Use `bh.confusion(truth, predicted)`.",
    "auc roc_auc_score roc_curve": "Use `bh.roc(truth, score).auc`, or its curve().",
    "mse rmse mean_squared_error mean_absolute_error r2_score": (
        "Use `bh.regression_metrics(truth, predicted)`."
    ),
    "read_csv read_table read_parquet read_excel": (
        "Give a file's path as the data. For options, use `bh.source(path)`."
    ),
    "data datasets load_data load_dataset get_rdataset": "Use `bh.example('auto')`.",
    "saveRDS dump": "Use `bh.save(fit, path)`, then bh.load.",
}

PLOTS: Table = {
    "plot residuals resid residplot qq qqplot qqnorm leverage influence influence_plot": (
        "For R's plot(fit), use `bh.plot.diagnostics(fit, data)`."
    ),
    "fit abline regplot lmplot plot_fit predictions": "Use `bh.plot.fitted(fit, data)`.",
    "termplot crPlots plot_ccpr partial_dependence": "Use `bh.plot.terms(fit, data)`.",
    "pairplot scatter_matrix ggpairs": "Use `bh.plot.pairs('y ~ x + z', data)`.",
    "coef coefplot forest": "Use `bh.plot.coefficients(fit)`.",
    "roc_curve RocCurveDisplay": "Use `bh.plot.roc(bh.roc(truth, score))`.",
    "confusion_matrix": "Use `bh.plot.confusion(bh.confusion(truth, predicted))`.",
    "decision_boundary DecisionBoundaryDisplay": "Use bh.plot.regions.",
    "show savefig": "Each plot returns a Matplotlib figure, which has savefig.",
}

ESTIMATORS: Table = {
    "LassoCV": "Use `Lasso()`, which tunes its penalty.",
    "RidgeCV": "Use `Ridge()`, which tunes its penalty.",
    "ElasticNetCV": "Use `ElasticNet()`, which tunes its penalty.",
    "LogisticRegressionCV": "Use `LogisticRegression(penalty='auto')`.",
    "GaussianNB": "Use `NaiveBayes()`.",
    "HuberRegressor": "Use `RobustRegression()`.",
}

ATTRIBUTES: Table = {
    "fit fit_transform": "Fit? It is fitted already: leave out .fit(), and `print(fit)`.",
    "fit_regularized": "Fit? For a penalty, use bh.lasso, bh.ridge or bh.elastic_net.",
    "params coef coef_ coefs coefficients fe_params fixef": (
        "Use `fit.coef`, or with names `fit.tidy()`.",
        "GroupedFit|Displayed? Use `fit.tidy()['estimate']`.",
        "Fit? It has no coefficients. See what it has with `print(fit)`.",
    ),
    "intercept intercept_": "coefficients? See the first rows of `fit.tidy()`.",
    "pvalues pvalue p_values pvals": (
        "Use `fit.tidy()['p_value']`.",
        *_NO_TESTS,
        "Use `fit.p_value`.",
    ),
    "tvalues tvalue zvalues t_values": ("Use `fit.tidy()['statistic']`.", *_NO_TESTS),
    "bse se stderr std_err std_errors": ("Use `fit.tidy()['std_error']`.", *_NO_TESTS),
    "conf_int confint ci": (
        "Use `fit.tidy()['conf_low']` and conf_high. tidy takes level=.",
        "Use `fit.auc_interval()`.",
        "Use `fit.interval()`.",
        *_NO_TESTS,
    ),
    "cov_params": ("wald|Displayed? Use `fit.vcov`.", *_NO_TESTS),
    "get_robustcov_results HC0_se HC1_se HC2_se HC3_se": "vcov=? Refit it with vcov= or cluster=.",
    "t_test f_test wald_test": ("wald? Use `fit.test('x = 0')`.", *_NO_TESTS),
    "anova compare_f_test compare_lr_test": "wald? Use `bh.anova(fit, data=data)`.",
    "odds_ratios odds_ratio": "logit|ordinal|multinomial? Use `fit.tidy(exponentiate=True)`.",
    "resid resid_deviance": (f"resid? {_NO_ROWS} `fit.residuals(data)`.", *_SCORE),
    "resid_response resid_pearson": f"resid? {_NO_ROWS} `fit.augment(data)` has fitted values.",
    "fitted fittedvalues fitted_values": (
        f"classes? {_NO_ROWS} `fit.predict_proba(data)`.",
        f"{_NO_ROWS} `fit.predict(data)`.",
    ),
    "get_influence hatvalues cooks_distance rstandard rstudent": (
        "influence? Use `fit.augment(data)`, which adds hat, std_resid, student_resid and cooks_d."
    ),
    "get_prediction": (
        _PICK,
        _ABSORBED,
        "wald? Use `fit.predict_interval(data)`.",
        "It has no intervals. Use `fit.predict(data)`.",
    ),
    "predict_proba predict_log_proba": (
        "classes? Use `fit.predict_proba(data)`.",
        "It predicts numbers, with `fit.predict(data)`. For classes, use bh.logit.",
    ),
    "decision_function linear_predictors": (
        "Use `fit.discriminant_scores(data)`.",
        "coefficients? Use `fit.predict(data, scale='link')`.",
        "classes? Use `fit.predict_proba(data)`.",
    ),
    "transform": "Use `fit.project(data)`.",
    "score accuracy mse rmse": (*_SCORE, "['metric']? Use `fit.tidy()`."),
    "rsquared r2 r_squared": ("Use `fit.r_squared`.", *_SCORE),
    "rsquared_adj": ("Use `fit.adj_r_squared`.", *_SCORE),
    "prsquared pseudo_rsquared": (
        "The share of deviance explained is `1 - fit.deviance / fit.null_deviance`.",
        *_SCORE,
    ),
    "fvalue fstatistic": "ols|WaldTest? Use `fit.statistic`.",
    "f_pvalue llr_pvalue": "Use `fit.p_value`.",
    "llf logLik loglik": "Use `fit.log_likelihood`.",
    "df_resid": "Use `fit.df_residual`.",
    "df_model": "Use `fit.df`.",
    "ssr rss": "ols? Use `fit.deviance`.",
    "scale mse_resid": ("Use `fit.dispersion`.", "ols|mixed? Use `fit.sigma ** 2`."),
    "n n_obs": "Use `fit.nobs`.",
    "exog_names feature_names_in_": "Fit? Use `fit.terms`.",
    "classes_": "Use `fit.classes`.",
    "alpha alpha_ lambda_ lambda_min": "Use `fit.penalty`.",
    "mse_path_ cvm": "penalty? If it chose among penalties, see fit.tuning().",
    "n_neighbors": "Use `fit.k`.",
    "ranef": "random? Use `fit.random_effects()`.",
    "cov_re VarCorr": "random? Use `fit.variances()`.",
    "get_margeff": "wald? Use `bh.marginal_effects(fit, data)`.",
    "summary2": "Use `print(fit)`.",
    "summary_frame to_frame to_pandas cv_results_": (
        "Use `fit.tidy().to_pandas()`.",
        "Use `fit.table().to_pandas()`.",
        "Use `fit.curve().to_pandas()`.",
    ),
    "best_params_ best_estimator_": ("Use `fit.best_spec`.", "Use `fit.best`."),
    "test_score scores mean": "CrossValidation? Use `fit.tidy()`, or `fit.by_fold()`.",
    "pred_table": "Classifier? Use `bh.evaluate(fit, data).confusion`.",
    "recall tpr fpr": (
        "Use `fit.sensitivity` and `fit.false_positive_rate`.",
        "Use `fit.curve()`.",
    ),
    "save": "Fit? Use `bh.save(fit, path)`.",
    "plot": (
        "influence? Use `bh.plot.diagnostics(fit, data)`, or see dir(bh.plot).",
        "Plots are functions, which dir(bh.plot) lists.",
    ),
}

KEYWORDS: Table = {
    "newdata new_data exog X df": "Give the rows as `data=`.",
    "y endog": f"{_IN_FORMULA} 'y ~ x'. For arrays, the data is {{'y': y, 'x': X}}.",
    "y_true": "Use `truth=`.",
    "y_pred y_score y_prob": ("Use `predicted=`.", "Use `score=`.", "Use `probability=`."),
    "interval level se_fit return_std": (
        f"predict {_PICK}",
        f"predict {_ABSORBED}",
        "predict wald? Use `fit.predict_interval(data, kind='confidence')`; 'prediction' is for a "
        "new response, where errors are normal.",
        "predict_interval? Use `kind='confidence'` or 'prediction'.",
        "predict? This fit has no intervals. For those, use bh.ols, bh.logit or bh.glm.",
    ),
    "type typ which linear": (
        "anova? Use `kind='II'`, 'I' or 'III'.",
        "predict_interval? Use `kind='confidence'` or 'prediction'.",
        "predict classes coefficients? `fit.predict_proba(data)` gives probabilities, "
        "`scale='link'` the linear predictor, and predict alone classes.",
        "predict classes? `fit.predict_proba(data)` gives probabilities, and predict classes.",
        "predict coefficients? It gives the response; `scale='link'` is the linear predictor.",
        "predict? Leave it out: it predicts the response.",
        "residuals? It has one kind. `fit.augment(data)` has fitted values and any other kinds.",
        "diagnostics? Leave it out: every panel is drawn.",
    ),
    "test": "anova? Leave it out: the test is the one that suits the model.",
    "re_form": "predict|predict_interval random? Use `population=True`.",
    "alpha": (
        "elastic_net? scikit-learn's alpha is like `penalty=0.1`, and glmnet's is `mix=0.5`.",
        "scikit-learn's alpha is like `penalty=0.1`, but that acts on standardised columns. For "
        "glmnet's, choose bh.ridge, bh.lasso or bh.elastic_net.",
        "ax=|axes=? For transparency, edit the figure that it returns. A plot that has intervals "
        "takes level=.",
        "Use `level=0.95`, which is 1 - alpha.",
        f"{_UNPENALIZED} For the level of intervals, use tidy(level=0.95) on the fit.",
        "summary wald? Use `fit.tidy(level=0.95)`, where the level is 1 - alpha.",
    ),
    "conf_level": "Use `level=0.95`.",
    "conf_int": "tidy wald? Leave it out: the intervals are always there.",
    "C lambda_ lam alphas lambdas": (
        "Use `penalty=0.1`, or a list. A larger one shrinks more.",
        _UNPENALIZED,
    ),
    "l1_ratio L1_wt": ("Use `mix=0.5`.", "formula=? Use bh.elastic_net, which takes mix=."),
    "cov_type se_type robust cov_kwds": (
        "ols|glm|poisson|logit? Use `vcov='HC3'`, or for clustered errors `cluster='g'`.",
        "Use `vcov='HC1'`, or for clustered errors `cluster='g'`.",
        "formula=? Robust errors are an option of other models, such as bh.ols and bh.glm.",
        "Choose the errors when fitting, with vcov= or cluster= in bh.ols, bh.glm and the like.",
    ),
    "maxlags": "Use `vcov='HAC', lags=4`.",
    "groups clusters re_formula random": (
        f"mixed|gam {_IN_FORMULA} 'y ~ x + (1 | g)'.",
        "For clustered errors, use `cluster='g'`. For random effects, use bh.mixed.",
    ),
    "REML reml": "mixed? Use `method='ML'` or 'REML'.",
    "exposure offset": (
        "predict|predict_interval? An offset is read from the column that the formula names.",
        "ols|glm|poisson|logit|mixed|gam|ridge|lasso|elastic_net? Write it in the formula, as in "
        "'n ~ x + offset(log(w))'.",
    ),
    "fit_intercept intercept hasconst": "ols|glm|poisson|logit|robust|quantile|mixed|ridge|lasso|"
    "elastic_net? The formula has one. To drop it, write 'y ~ 0 + x'.",
    "contrasts": f"{_IN_FORMULA} 'y ~ C(g, sum)'.",
    "subset": "data=? Filter the data first, as with `bh.source(data, where='year > 75')`.",
    "na_action missing na_rm": (
        "Rows with missing values are dropped and counted. To fill them, use `impute=True`."
    ),
    "sample_weight weight var_weights": ("Use `weights='w'`.", "For whole numbers, `counts='k'`."),
    "sampling_weights": (
        "mixed|gam? It estimates variances and penalties from a likelihood, which one survey "
        "weight for each row would bias. Use ols or glm, with cluster= in place of random terms "
        "and ns() in place of s()."
    ),
    "freq_weights": "Use `counts='k'`.",
    "class_weight prior": (
        "Use `priors=`.",
        "logit? Move the threshold with the fit's with_threshold, or weight rows by `weights='w'`.",
    ),
    "pos_label": "Use `positive=`.",
    "cutoff": "threshold=? With two classes, use threshold=.",
    "s": "predict penalty? It predicts at `fit.penalty`. For another, refit with penalty=.",
    "exp": "Use `exponentiate=True`.",
    "trace verbose": "select? Leave it out: the result prints every step.",
    "method": (
        "gam? Leave it out: smooths are chosen by REML.",
        "Use `direction='forward'`, 'backward', 'both' or 'exhaustive'.",
    ),
    "q": "Use `tau=0.5`.",
    "M": "robust? Use `psi='huber'`.",
    "n_neighbors": "Use `k=5`.",
    "reg_param": "Use `shrinkage=0.1`.",
    "normalize scale": "Use `standardize=True`.",
    "maxiter max_iter maxit tol disp": "formula=? Leave it out: fits run to convergence.",
    "random_state seed": ("Use `rng=1`.", "Leave it out: nothing here is random."),
    "cv nfolds n_folds n_splits": "Use `folds=10`.",
    "k K": ("Use `folds=10`.", "Use `criterion='bic'`.", "Use `k=5`."),
    "estimator": "Use `model=`.",
    "scoring": "cross_validate? Leave it out: every metric is computed.",
    "test_size train_size prop": "split? Use `test=0.25`, the share of rows held out.",
    "shuffle": "Rows are shuffled, unless `time='year'` names a column that orders them.",
    "R B n_boot n_resamples": "Use `replicates=200`.",
    "n_bins": "Use `bins=10`.",
    "sep delimiter": "Use `separator=','`.",
    "na_values": "source? Use `missing=`.",
    "skiprows": "Use `skip=`.",
    "hue": "fitted? Use `by='g'`.",
    "figsize": ("Make the figure yourself, and pass `ax=`.", "Make the figure, and pass `axes=`."),
}

_USES = re.compile(r"\bfit(\.\w+)|(?<=tidy\(\))(\['\w+'\])|(?:^|, )(\w+=)")


def hint(table: Table, name: str, features: Callable[[], Collection[str]] | None = None) -> str:
    """Give our spelling of a name, after a space; nothing if no hint holds.

    `features` lists what the owner has, and is called only for a name that is in the table.
    """
    found = next((hints for names, hints in table.items() if name in names.split()), ())
    has = set(features()) if found and features else None
    for each in [found] if isinstance(found, str) else found:
        conditions, _, text = each.rpartition("? ")
        if has is None or all(has & {*need.split("|")} for need in _needs(conditions, text)):
            return f" {text}"
    return ""


def _needs(conditions: str, text: str) -> list[str]:
    # A keyword inside a call belongs to that call, and not to the owner.
    spans = (re.sub(r"\([^)]+\)", "", code) for code in re.findall("`(.+?)`", text))
    return [*conditions.split(), *("".join(use) for code in spans for use in _USES.findall(code))]
