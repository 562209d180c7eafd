# Writes glm_inference.json, from the bundled Carseats table. Run from the project's root.
suppressMessages({library(jsonlite); library(MASS); library(sandwich); library(statmod)
                  library(ordinal); library(survey); library(car); library(marginaleffects)})
d <- read.csv("src/betahat/sources/data/carseats.csv.gz", stringsAsFactors = TRUE)
d$Shelf <- factor(d$ShelveLoc, c("Bad", "Medium", "Good"), ordered = TRUE)
tight <- glm.control(epsilon = 1e-14, maxit = 1000)
plain <- function(x) I(unname(x))
slope <- function(f, h) (8 * (f(h) - f(-h)) - f(2 * h) + f(-2 * h)) / (12 * h)

# marginaleffects takes plain differences, so these use Richardson's extrapolation, and are
# compared with it below. `average` takes coefficients and rows.
effects <- function(average, b, covariance) {
  at <- function(b) c(rbind(
    slope(function(h) average(b, transform(d, Income = Income + h)), 0.1),
    average(b, transform(d, Urban = factor("Yes", c("No", "Yes")))) -
      average(b, transform(d, Urban = factor("No", c("No", "Yes"))))))
  jacobian <- sapply(seq_along(b), function(j) {
    slope(function(h) at(b + h * (seq_along(b) == j)), 1e-2 * sqrt(covariance[j, j]))
  })
  list(estimate = at(b), std_error = sqrt(diag(jacobian %*% covariance %*% t(jacobian))))
}
columns <- function(rows) model.matrix(~ Income * Urban, rows)
# confint interpolates a coarse profile, so each end is refined as a root of the deviance.
refined <- function(ends, excess) {
  t(sapply(seq_len(nrow(ends)), function(j) sapply(ends[j, ], function(end) {
    uniroot(excess, end + c(-1, 1) * diff(ends[j, ]) / 100, j = j, tol = 1e-14)$root
  })))
}

record <- function(response, name, link, family, offset = "", power = NULL) {
  text <- paste0(response, " ~ Income * Urban", offset)
  fitted_to <- function(terms) {
    formula <- as.formula(paste0(response, " ~ ", terms, offset))
    if (is.null(family)) return(glm.nb(formula, d, control = glm.control(1e-12, 500)))
    first <- glm(formula, family, d, control = tight, mustart = rep(mean(y), nrow(d)))
    eval(bquote(glm(.(formula), .(family), d, control = tight, mustart = .(fitted(first)))))
  }
  y <- as.numeric(d[[response]]) - is.factor(d[[response]])
  fit <- fitted_to("Income * Urban")
  dispersion <- summary(fit)$dispersion
  if (is.null(family)) {
    ratio <- function(a, b) fitted_to(b)$twologlik - fitted_to(a)$twologlik
    sequential <- c(ratio("1", "Income"), ratio("Income", "Income + Urban"),
                    ratio("Income + Urban", "Income * Urban"))
    each_last <- replace(sequential, 1, ratio("Urban", "Income + Urban"))
    nested <- anova(fitted_to("Income"), fit)[2, "Pr(Chi)"]
    sequential <- pchisq(sequential, 1, lower.tail = FALSE)
    each_last <- pchisq(each_last, 1, lower.tail = FALSE)
  } else {
    test <- if (dispersion == 1) "Chisq" else "F"
    p_values <- function(table) c(na.omit(table[[ncol(table)]]))
    sequential <- p_values(anova(fit, test = test))
    each_last <- p_values(Anova(fit, test.statistic = if (test == "F") "F" else "LR"))
    nested <- p_values(anova(fitted_to("Income"), fit, test = test))
  }
  shift <- if (is.null(fit$offset)) 0 else fit$offset
  x <- columns(d)
  ends <- refined(suppressMessages(confint(fit)), function(value, j) {
    held <- glm.fit(x[, -j], y, offset = shift + value * x[, j], family = fit$family,
                    mustart = fitted(fit), control = tight)
    (held$deviance - deviance(fit)) / dispersion - qchisq(0.95, 1)
  })
  found <- effects(function(b, rows) mean(fit$family$linkinv(columns(rows) %*% b + shift)),
                   coef(fit), vcov(fit))
  theirs <- avg_slopes(fit, newdata = d, variables = c("Income", "Urban"))
  stopifnot(all.equal(found, as.list(theirs)[c("estimate", "std.error")], 1e-3, check.attributes = FALSE))
  list(formula = text, options = c(list(family = name, link = link), power = power),
       sequential = sequential, each_last = each_last, nested = nested, profile = unname(ends),
       effects = found, vif = plain(suppressMessages(vif(fit))),
       crude = plain(coef(summary(fitted_to("Urban")))[2, 1:2]))
}

fits <- list(
  record("Population", "negative_binomial", "log", NULL, " + offset(log(Age))"),
  record("Advertising", "poisson", "log", poisson(), " + offset(log(Age))"),
  record("Advertising", "quasipoisson", "log", quasipoisson()),
  record("Advertising", "tweedie", "log", tweedie(1.4, 0), power = 1.4),
  record("Price", "inverse_gaussian", "log", inverse.gaussian("log")),
  record("Price", "gaussian", "log", gaussian("log")),
  record("US", "quasibinomial", "logit", quasibinomial()))
for (link in c("identity", "sqrt")) {
  fits <- c(fits, list(record("Advertising", "poisson", link, poisson(make.link(link)))))
}
for (link in c("log", "inverse", "identity")) {
  fits <- c(fits, list(record("Price", "gamma", link, Gamma(make.link(link)))))
}
for (link in c("probit", "cloglog", "log", "identity")) {
  fits <- c(fits, list(record("US", "binomial", link, binomial(make.link(link)))))
}

ordinals <- lapply(c("logit", "probit", "cloglog"), function(link) {
  fitted_to <- function(terms, rows = d) {
    clm(as.formula(paste("Shelf ~", terms)), data = rows, link = link, control = list(gradTol = 1e-9))
  }
  fit <- clm(Shelf ~ Income * Urban, data = d, link = link, control = list(gradTol = 1e-9))
  ratio <- function(a, b) 2 * (fitted_to(b)$logLik - fitted_to(a)$logLik)
  sequential <- c(ratio("1", "Income"), ratio("Income", "Income + Urban"),
                  ratio("Income + Urban", "Income * Urban"))
  x <- columns(d)[, -1]
  ends <- refined(confint(fit), function(value, j) {
    rows <- data.frame(Shelf = d$Shelf, a = x[, -j][, 1], b = x[, -j][, 2], held = value * x[, j])
    2 * (fit$logLik - fitted_to("a + b + offset(held)", rows)$logLik) - qchisq(0.95, 1)
  })
  average <- function(b, rows) {
    below <- make.link(link)$linkinv(outer(-c(columns(rows)[, -1] %*% b[-(1:2)]), b[1:2], "+"))
    diff(c(0, unname(colMeans(below)), 1))
  }
  p_value <- function(statistic, df = 1) pchisq(statistic, df, lower.tail = FALSE)
  list(formula = "ShelveLoc ~ Income * Urban",
       options = list(model = "ordinal", link = link, order = levels(d$Shelf)),
       sequential = p_value(sequential),
       each_last = p_value(replace(sequential, 1, ratio("Urban", "Income + Urban"))),
       nested = p_value(sum(sequential[-1]), 2), profile = unname(ends),
       effects = effects(average, coef(fit), vcov(fit)),
       vif = plain(diag(solve(cov2cor(vcov(fit)[-(1:2), -(1:2)])))),
       crude = plain(coef(summary(fitted_to("Urban")))[3, 1:2]))
})

sampled <- svyglm(US ~ Income * Urban, svydesign(~1, weights = ~Population, data = d),
                  family = quasibinomial, control = tight)
weighted <- effects(function(b, rows) weighted.mean(plogis(columns(rows) %*% b), d$Population),
                    coef(sampled), vcov(sampled))
write_json(list(fits = c(fits, ordinals), sampled = weighted), "tests/r/glm_inference.json",
           digits = 11, auto_unbox = TRUE)
