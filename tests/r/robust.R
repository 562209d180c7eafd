# Writes robust.json. Run from the project's root, after regression.R.
suppressMessages({library(jsonlite); library(MASS); library(sandwich)})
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

# sandwich's methods for rlm misplace its weights, so they are given rows already weighted. They also
# drop the sign of the bisquare's slope, so its bread is written out.
errors <- function(psi, weights = NULL) {
  given <- if (is.null(weights)) rep(1, nrow(d)) else d[[weights]]
  fit <- rlm(y ~ x + z + g, d, weights = given, psi = paste0("psi.", psi), maxit = 5000, acc = 1e-14)
  x <- model.matrix(y ~ x + z + g, d) * sqrt(given)
  plain <- rlm(I(d$y * sqrt(given)) ~ 0 + x, psi = paste0("psi.", psi), maxit = 5000, acc = 1e-14)
  slopes <- plain$psi(resid(plain) / plain$s, deriv = 1) / plain$s
  b <- if (psi == "huber") bread(plain) else nrow(x) * solve(crossprod(x, slopes * x))
  se <- function(m) I(unname(sqrt(diag(sandwich(plain, bread. = b, meat. = m)))))
  bartlett <- 1 - 0:3 / 4
  list(options = c(list(psi = psi), weights = weights), estimate = I(unname(coef(fit))),
       sigma = fit$s, weights = fit$w[1:40], hat = unname(hat(x, FALSE))[1:40],
       classical = I(unname(coef(summary(plain))[, 2])),
       HC0 = se(meat(plain)), HC1 = se(meat(plain, adjust = TRUE)),
       HAC = se(meatHAC(plain, weights = bartlett, adjust = FALSE)),
       firm = se(meatCL(plain, d$firm, type = "HC1")))
}
sandwiches <- list(errors("huber"), errors("huber", "w"), errors("bisquare"), errors("bisquare", "w"))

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
write_json(list(fits = fits, mixtures = mixtures, sandwiches = sandwiches),
           "tests/r/robust.json", digits = NA,
           auto_unbox = TRUE)
