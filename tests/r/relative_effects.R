# Writes relative_effects.json: event studies and dose-response curves. Run from the project's root.
suppressMessages({library(jsonlite); library(fixest); library(splines); library(mgcv)})
setFixest_notes(FALSE)
d <- subset(read.csv("examples/data/castle.csv"), adopted %in% c(0, 2007))
d$law <- sign(d$adopted)
study <- feols(log(homicide) ~ i(year, law, ref = 2005) | state + year, d, cluster = ~state)

# Log odds ratios at the least and greatest x, against x = 1.
p <- read.csv("tests/data/panel.csv")
new <- data.frame(x = c(1, range(p$x)), z = 50)
ends <- function(fit, columns) {
  changes <- sweep(columns[-1, ], 2, columns[1, ])
  errors <- sqrt(rowSums(changes %*% vcov(fit) * changes))
  unname(exp(drop(changes %*% coef(fit)) + outer(errors, qnorm(c(0.5, 0.025, 0.975)))))
}
spline <- glm(b ~ ns(x, df = 3) + z, binomial, p, control = list(epsilon = 1e-14))
smooth <- gam(k ~ s(x, bs = "cr") + z, poisson, p, method = "REML")
write_json(list(
  study = unname(cbind(coef(study), as.matrix(confint(study)))),
  spline = ends(spline, model.matrix(delete.response(terms(spline)), new)),
  smooth = ends(smooth, predict(smooth, new, type = "lpmatrix"))
), "tests/r/relative_effects.json", digits = 12)
