# Writes errors.json, from the panel that panels.R makes. Run from the project's root.
suppressMessages({library(jsonlite); library(sandwich); library(fixest); library(survey)})
setFixest_notes(FALSE)
d <- read.csv("tests/data/panel.csv")
plain <- function(x) I(unname(as.vector(x)))
tight <- glm.control(epsilon = 1e-14, maxit = 100)
estimates <- function(fit) list(estimate = plain(coef(fit)), std_error = plain(sqrt(diag(vcov(fit)))))

survey <- function(ids) svydesign(ids, weights = ~w, data = d)
risks <- lapply(list(rows = ~1, state = ~state), function(ids) {
  estimates(svyglm(b ~ x + g, survey(ids), family = quasipoisson, control = tight))
})

# Twelve states. With their covariance, t has 11 df, and Hotelling's F for the factor 2 and 10.
clustered <- function(formula, family) {
  fit <- glm(formula, family, d, control = tight)
  b <- coef(fit)
  v <- vcovCL(fit, ~state)
  f <- c(b[3:4] %*% solve(v[3:4, 3:4], b[3:4])) * 10 / (2 * 11)
  list(p_value = plain(2 * pt(-abs(b / sqrt(diag(v))), 11)), joint = pf(f, 2, 10, lower.tail = FALSE))
}
tests <- list(logit = clustered(b ~ x + g, binomial), poisson = clustered(k ~ x + g, poisson))

d$treated <- d$firm %% 2
event <- estimates(feols(y ~ i(year, treated, ref = 2004) | firm + year, d, ~firm, fixef.tol = 1e-11))

write_json(list(risks = risks, tests = tests, event = event), "tests/r/errors.json",
           digits = 11, auto_unbox = TRUE)
