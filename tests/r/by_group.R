# Writes by_group.json. Run from the project's root.
suppressMessages({library(jsonlite); library(sandwich)})
d <- read.csv("tests/data/panel.csv")
each <- function(fit, errors = vcov) lapply(split(d, d$year), function(rows) {
  m <- fit(rows)
  list(estimate = unname(coef(m)), std_error = unname(sqrt(diag(errors(m)))), deviance = deviance(m),
       bic = BIC(m))
})
tight <- glm.control(epsilon = 1e-15, maxit = 100)
write_json(list(
  ols = each(function(r) lm(y ~ x + z + g, r)),
  weighted = each(function(r) lm(y ~ x + z + g, r, weights = w), function(m) vcovHC(m, "HC3")),
  logit = each(function(r) glm(b ~ x + z + g, binomial, r, control = tight)),
  probit = each(function(r) glm(b ~ x + z, binomial("probit"), r, control = tight)),
  poisson = each(function(r) glm(k ~ x + g + offset(log(w)), poisson, r, control = tight)),
  gamma = each(function(r) glm(cost ~ x + z, Gamma("log"), r, control = tight))
), "tests/r/by_group.json", digits = 11, auto_unbox = TRUE)
