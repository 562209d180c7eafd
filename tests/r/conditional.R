# Writes conditional.json, for the panel of panels.R. Run from the project's root.
suppressMessages({library(jsonlite); library(survival)})
d <- read.csv("tests/data/panel.csv")
d <- transform(d, n = 1 + year %% 3, trials = pmax(k, 1 + year %% 4), firm_weight = 1 + firm %% 4)
plain <- function(x) I(unname(as.vector(x)))
tight <- coxph.control(eps = 1e-13, toler.chol = 1e-14, iter.max = 100)

exact <- function(terms, rows, formula = paste("b ~", terms, "| firm"), options = NULL) {
  fit <- clogit(as.formula(paste("b ~", terms, "+ strata(firm)")), rows, method = "exact",
                control = tight)
  list(formula = formula, options = as.list(options), estimate = plain(coef(fit)),
       std_error = plain(sqrt(diag(vcov(fit)))), log_likelihood = fit$loglik[2], aic = AIC(fit),
       statistic = 2 * diff(fit$loglik))
}
each_trial <- d[rep(seq_len(nrow(d)), d$trials), ]
each_trial$b <- 1 * (sequence(d$trials) <= each_trial$k)
copies <- d[rep(seq_len(nrow(d)), d$firm_weight), ]
copies$firm <- paste(copies$firm, sequence(d$firm_weight))
fits <- list(
  plain = exact("x + z + g", d),
  offset = exact("x + offset(w)", d),
  counts = exact("x + z", d[rep(seq_len(nrow(d)), d$n), ], options = c(counts = "n")),
  trials = exact("x + z", each_trial, "k ~ x + z | firm", c(trials = "trials")))

# survival has no sandwich for the exact method, but with one case in a stratum Breslow's is exact.
sets <- d[d$b == 0 | !duplicated(d[c("firm", "b")]), ]
by_state <- coxph(Surv(rep(1, nrow(sets)), b) ~ x + z + strata(firm) + cluster(state), sets,
                  ties = "breslow", control = tight)
by_firm <- coxph(Surv(rep(1, nrow(sets)), b) ~ x + z + strata(firm) + cluster(firm), sets,
                 ties = "breslow", control = tight)
write_json(list(fits = fits, weighted = exact("x + z", copies)$estimate,
                state = plain(sqrt(diag(vcov(by_state)))), firm = plain(sqrt(diag(vcov(by_firm))))),
           "tests/r/conditional.json", digits = 11, auto_unbox = TRUE)
