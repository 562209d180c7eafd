# Writes robust.json. Run from the project's root, after regression.R.
suppressMessages({library(jsonlite); library(MASS)})
d <- read.csv("tests/data/mixed.csv")
converged <- function(formula, rows, psi) {
  rlm(as.formula(formula), rows, psi = paste0("psi.", psi), maxit = 5000, acc = 1e-14)
}
record <- function(formula, psi, counts = NULL) {
  fit <- converged(formula, if (is.null(counts)) d else d[rep(seq_len(nrow(d)), d$k), ], psi)
  list(formula = formula, options = c(list(psi = psi), counts = counts),
       estimate = I(unname(coef(fit))), std_error = I(unname(coef(summary(fit))[, 2])),
       sigma = fit$s, weights = fit$w[!grepl("[.]", names(resid(fit)))][1:40])
}
formulas <- c("y ~ x + z + g", "y ~ 1", "z ~ x * h", "y ~ 0 + x + u", "y ~ 0 + g + poly(x, 3)",
              "exp(z) ~ x + I(x^2) + I(x^3) + I(x^4)")
fits <- list()
for (psi in c("huber", "bisquare")) {
  fits <- c(fits, lapply(formulas, record, psi), list(record("y ~ x + h", psi, "k")))
}

# Two populations, where the bisquare has several solutions and the start decides among them.
set.seed(2)
mixtures <- lapply(1:20, function(i) {
  x <- round(rnorm(30), 2)
  y <- round(ifelse(runif(30) < 0.35, 4 - 2 * x, x) + rnorm(30, sd = 0.3), 2)
  both <- lapply(c(huber = "huber", bisquare = "bisquare"), function(psi) {
    unname(coef(converged("y ~ x", data.frame(x, y), psi)))
  })
  c(list(x = x, y = y), both)
})
write_json(list(fits = fits, mixtures = mixtures), "tests/r/robust.json", digits = NA,
           auto_unbox = TRUE)
