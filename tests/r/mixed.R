# Writes mixed.json: lme4's, lmerTest's and glmmTMB's fits to the tables of standard_tables.R.
# Run from the project's root.
suppressMessages({library(jsonlite); library(lmerTest); library(glmmTMB); library(emmeans)})
table_of <- function(name) read.csv(sprintf("tests/data/standard/%s.csv", name), stringsAsFactors = TRUE)
plain <- function(x) I(unname(as.vector(x)))
for_r <- function(formula) as.formula(gsub("C(", "factor(", formula, fixed = TRUE), parent.frame())
# The defaults stop at three or four digits.
exact <- list(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-11, maxfun = 1e5))

describe <- function(fit, table, formula, options) {
  part <- function(x) if (inherits(fit, "glmmTMB")) x$cond else x
  coefficients <- part(coef(summary(fit)))
  terms <- part(VarCorr(fit))
  effects <- as.data.frame(ranef(fit))
  list(table = table, formula = formula, options = options, terms = plain(rownames(coefficients)),
       estimate = plain(coefficients[, 1]), std_error = plain(coefficients[, 2]),
       p_value = plain(coefficients[, ncol(coefficients)]),
       log_likelihood = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit), sigma = sigma(fit),
       random = unname(Map(function(group, v) list(
         group = group, terms = plain(rownames(v)), std_dev = plain(attr(v, "stddev")),
         correlations = plain(attr(v, "correlation")[lower.tri(v)])), names(terms), terms)),
       effects = if (nrow(effects) <= 60) list(
         group = plain(effects$grpvar), level = plain(effects$grp), term = plain(effects$term),
         estimate = plain(effects$condval), std_error = plain(effects$condsd)),
       fitted = plain(head(fitted(fit), 12)),
       population = plain(head(predict(fit, re.form = NA, type = "response"), 12)))
}

linear <- function(table, formula, method = "REML", weights = NULL, profile = FALSE, interacting = NULL) {
  d <- table_of(table)
  w <- if (!is.null(weights)) d[[weights]]
  fitted_to <- function(d) do.call(lmer, list(for_r(formula), d, REML = method == "REML", weights = w,
                                              control = do.call(lmerControl, exact)))
  fit <- fitted_to(d)
  # betahat's type III tests put an interacting number at its mean.
  d[interacting] <- lapply(d[interacting], function(x) x - mean(x))
  tests <- function(fit, type) with(anova(fit, type = type), list(
    statistic = plain(`F value`), df = plain(NumDF), df_denominator = plain(DenDF), p_value = plain(`Pr(>F)`)))
  # lmerTest's type II does not take `x:g` to contain `g`, and so tests `g` where x is 0. In `x * g`,
  # the test of `g` after all that does not contain it is the sequential one.
  second <- tests(fit, 2)
  if (length(interacting)) second <- Map(function(own, sequential) replace(own, 2, sequential[2]), second, tests(fit, 1))
  c(describe(fit, table, formula, c(list(method = method), weights = weights)),
    list(df = plain(coef(summary(fit))[, "df"]), singular = isSingular(fit)),
    if (length(fixef(fit)) > 1) list(anova_2 = second, anova_3 = tests(fitted_to(d), 3)),
    if (profile) list(profile = as.data.frame(confint(fit, "theta_", quiet = TRUE, signames = FALSE))))
}

# glmmTMB differentiates Laplace's approximation exactly; glmer does so numerically, and leaves its
# inner search early unless told otherwise.
generalized <- function(table, formula, family, link = NULL) {
  d <- table_of(table)
  theirs <- do.call(switch(family, negative_binomial = "nbinom2", gamma = "Gamma", family),
                    as.list(if (family == "gamma") "log" else link))
  fit <- do.call(glmmTMB, list(for_r(formula), d, theirs))
  for (step in 1:2) {  # Newton's steps, since nlminb stops at five digits
    at <- fit$fit$par - c(fit$sdr$cov.fixed %*% c(fit$obj$gr(fit$fit$par)))
    fit <- do.call(glmmTMB, list(for_r(formula), d, theirs, start = split(unname(at), names(at))))
  }
  options <- c(list(family = family), link = link)
  answer <- describe(fit, table, formula, options)
  if (family %in% c("binomial", "poisson") && is.null(link)) {
    fit <- do.call(glmer, list(for_r(formula), d, theirs,
                               control = do.call(glmerControl, c(exact, tolPwrss = 1e-13))))
    answer$glmer <- describe(fit, table, formula, options)
  }
  answer
}

slopes <- "reaction ~ days + (days | subject)"
split_plot <- "yield ~ nitrogen * variety + (1 | block/variety)"
herds <- "cbind(incidence, size - incidence) ~ period + (1 | herd)"
fits <- suppressMessages(list(
  intercepts = linear("dyestuff", "yield ~ 1 + (1 | batch)", profile = TRUE),
  intercepts_ml = linear("dyestuff", "yield ~ 1 + (1 | batch)", "ML"),
  zero_variance = linear("dyestuff2", "yield ~ 1 + (1 | batch)", profile = TRUE),
  slopes = linear("sleepstudy", slopes, profile = TRUE),
  slopes_ml = linear("sleepstudy", slopes, "ML"),
  uncorrelated = linear("sleepstudy", "reaction ~ days + (days || subject)"),
  slopes_alone = linear("sleepstudy", "reaction ~ days + (0 + days | subject)"),
  nested = linear("pastes", "strength ~ 1 + (1 | batch/cask)", profile = TRUE),
  crossed = linear("penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)", profile = TRUE),
  cells = linear("cake", "angle ~ recipe * C(temp) + (1 | recipe:replicate)"),
  split_plot = linear("oats", split_plot),
  factor_slopes = linear("machines", "score ~ machine + (machine | worker)"),
  growth = linear("orthodont", "distance ~ age * sex + (age | subject)", interacting = "age"),
  unbalanced = linear("chickweight", "weight ~ time * C(diet) + (time | chick)", interacting = "time"),
  weighted = linear("curves", "y_site ~ x1 + g + offset(x0) + (1 | site)", weights = "w"),
  trials = generalized("cbpp", herds, "binomial"),
  probit = generalized("cbpp", herds, "binomial", "probit"),
  binary = generalized("bacteria", "y ~ trt + week + (1 | id)", "binomial"),
  poisson = generalized("grouseticks", "ticks ~ C(year) + I(height / 100 - 4.6) + (1 | brood) + (1 | location) + (1 | index)", "poisson"),
  poisson_slopes = generalized("epil", "y ~ log(base) + trt + period + (period | subject)", "poisson"),
  poisson_offset = generalized("curves", "count ~ x1 + g + offset(log(w)) + (1 | site)", "poisson"),
  negative_binomial = generalized("epil", "y ~ log(base) + trt + period + (1 | subject)", "negative_binomial"),
  gamma = generalized("sleepstudy", "reaction ~ days + (1 | subject)", "gamma")))

oats <- lmer(as.formula(split_plot), table_of("oats"), control = do.call(lmerControl, exact))
means <- suppressMessages(emmeans(oats, "variety", lmer.df = "satterthwaite"))
sleep <- table_of("sleepstudy")
ratio <- suppressMessages(anova(lmer(reaction ~ days + (1 | subject), sleep), lmer(slopes, sleep)))
write_json(list(fits = fits, means = as.data.frame(means), pairs = as.data.frame(pairs(means)),
                likelihood_ratio = list(statistic = ratio$Chisq[2], df = ratio$Df[2], p_value = ratio$`Pr(>Chisq)`[2])),
           "tests/r/mixed.json", digits = I(10), auto_unbox = TRUE, null = "null", na = "null")
