# Writes gam.json and gam_others.json: mgcv's fits to the tables of standard_tables.R.
# Run from the project's root.
suppressMessages({library(jsonlite); library(mgcv)})
plain <- function(x) I(unname(as.vector(x)))
for_mgcv <- function(formula) {
  formula <- gsub("\\bs\\(([^)]*)\\)", "s(\\1, bs = 'cr')", formula)
  formula <- gsub("cyclic=TRUE, bs = 'cr'", "bs = 'cc'", formula)
  as.formula(gsub("\\(1 \\| (\\w+)\\)", "s(\\1, bs = 're')", formula))
}

smooth <- function(table, formula, family = "gaussian", link = NULL, weights = NULL, power = NULL) {
  d <- read.csv(sprintf("tests/data/standard/%s.csv", table), stringsAsFactors = TRUE)
  if (!is.null(d$site)) d$site <- factor(d$site)
  theirs <- switch(family, negative_binomial = nb(), tweedie = Tweedie(power, "log"),
    do.call(switch(family, gamma = "Gamma", inverse_gaussian = "inverse.gaussian", family), as.list(link)))
  fit <- do.call(gam, list(for_mgcv(formula), theirs, d, if (!is.null(weights)) d[[weights]], method = "REML",
                           control = gam.control(epsilon = 1e-9, newton = list(conv.tol = 1e-9))))
  summary <- summary(fit)
  smooths <- summary$s.table[!sapply(fit$smooth, inherits, "random.effect"), , drop = FALSE]
  rows <- round(seq(1, nrow(d), length.out = 12))
  predicted <- predict(fit, d[rows, ], se.fit = TRUE)
  list(table = table, formula = formula, options = c(list(family = family), link = link, weights = weights, power = power),
       terms = plain(rownames(summary$p.table)), estimate = plain(summary$p.table[, 1]),
       std_error = plain(summary$p.table[, 2]), p_value = plain(summary$p.table[, 4]),
       smooths = list(term = plain(rownames(smooths)), edf = plain(smooths[, 1]), reference_df = plain(smooths[, 2]),
                      statistic = plain(smooths[, 3]), p_value = plain(smooths[, 4])),
       rows = rows - 1, link = plain(predicted$fit), link_error = plain(predicted$se.fit),
       edf = sum(fit$edf), scale = fit$scale, deviance = deviance(fit), log_likelihood = c(logLik(fit)),
       aic = AIC(fit), criterion = unname(fit$gcv.ubre), penalties = plain(fit$sp),
       theta = if (family == "negative_binomial") fit$family$getTheta(TRUE))
}

curves <- function(response, ...) smooth("curves", paste(response, "~ s(x1) + s(x2) + g"), ...)
fits <- list(
  one = smooth("mcycle", "accel ~ s(times)"),
  more_knots = smooth("mcycle", "accel ~ s(times, k=20)"),
  four = smooth("curves", "y ~ s(x0) + s(x1) + s(x2) + s(x3)"),
  ozone = smooth("airquality", "log(ozone) ~ s(wind) + s(temp) + solar_r"),
  collinear = smooth("chickweight", "weight ~ s(chick) + time + diet"),
  cyclic = smooth("nottem", "temp ~ s(month, k=8, cyclic=TRUE) + s(year)"),
  by_factor = smooth("curves", "y ~ g + s(x2, by=g) + x1"),
  weighted = curves("y", weights = "w"),
  random = smooth("curves", "y_site ~ s(x1) + s(x2) + (1 | site)"),
  trees = smooth("trees", "volume ~ s(girth) + s(height)", "gamma", "log"),
  logit = curves("event", "binomial"),
  probit = curves("event", "binomial", "probit"),
  cloglog = curves("event", "binomial", "cloglog"),
  trials = curves("cbind(events, trials - events)", "binomial"),
  poisson = smooth("curves", "count ~ s(x1) + s(x2) + offset(log(w))", "poisson"),
  poisson_random = smooth("curves", "count ~ s(x2) + x1 + offset(log(w)) + (1 | site)", "poisson"),
  quasipoisson = curves("count", "quasipoisson"),
  quasibinomial = curves("cbind(events, trials - events)", "quasibinomial"),
  negative_binomial = curves("count", "negative_binomial"),
  gamma = curves("cost", "gamma", "log"),
  inverse_gaussian = curves("cost", "inverse_gaussian", "log"),
  gaussian_log = curves("cost", "gaussian", "log"),
  tweedie = curves("count", "tweedie", power = 1.5))
write_json(fits, "tests/r/gam.json", digits = I(10), auto_unbox = TRUE, null = "null", na = "null")

# Where mgcv lays its answers out otherwise: its smooth by a number holds the constant slope too.
d <- read.csv("tests/data/standard/curves.csv")
compared <- function(small, big, family, test) {
  fit <- function(formula) gam(for_mgcv(formula), family, d, method = "REML")
  table <- anova(fit(small), fit(big), test = test)
  list(formulas = c(small, big), family = family, df = table$Df[2], p_value = table[2, ncol(table)])
}
write_json(list(by_number = smooth("curves", "y ~ s(x1) + s(x2, by=w)"),
                anova = list(compared("y ~ x0 + s(x2)", "y ~ s(x0) + s(x2)", "gaussian", "F"),
                             compared("event ~ x1", "event ~ x1 + s(x0)", "binomial", "Chisq"))),
           "tests/r/gam_others.json", digits = I(10), auto_unbox = TRUE, null = "null", na = "null")
