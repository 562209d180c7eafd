# Writes quantile.json and two of its tables. Run from the project's root.
suppressMessages({library(jsonlite); library(quantreg)})
data(engel, barro)
folder <- "tests/data/standard/%s.csv"
write.csv(engel, sprintf(folder, "engel"), row.names = FALSE, quote = FALSE)
write.csv(with(barro, data.frame(growth = y.net, gdp = lgdp2, life = lexp2, investment = Iy2)),
          sprintf(folder, "barro"), row.names = FALSE, quote = FALSE)
rows <- function(table) read.csv(if (table == "mixed") "tests/data/mixed.csv" else sprintf(folder, table))
record <- function(table, formula, tau, weights = NULL) {
  d <- rows(table)
  d$given <- if (is.null(weights)) 1 else d[[weights]]
  fit <- rq(as.formula(formula), tau, d, weights = given)
  tests <- suppressWarnings(summary(fit, se = "nid"))
  list(table = table, formula = formula, tau = tau, weights = weights, estimate = I(unname(coef(fit))),
       std_error = I(unname(coef(tests)[, 2])), df = tests$rdf,
       pinball = weighted.mean(resid(fit) * (tau - (resid(fit) < 0)), d$given))
}
fits <- c(
  lapply(c(0.05, 0.25, 0.5, 0.9), function(tau) record("engel", "foodexp ~ income", tau)),
  lapply(c(0.3, 0.5), function(tau) record("barro", "growth ~ gdp + life + investment", tau)),
  list(record("engel", "log(foodexp) ~ 0 + log(income)", 0.75),
       record("mixed", "y ~ x * h + z", 0.37), record("mixed", "y ~ x + z + g", 0.6, "w")))
write_json(fits, "tests/r/quantile.json", digits = NA, auto_unbox = TRUE, null = "null")
