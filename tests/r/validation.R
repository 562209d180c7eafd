# Writes validation.json from tests/data/mixed.csv. Run from the project's root.
suppressMessages({library(jsonlite); library(splines); library(MASS)})
d <- read.csv("tests/data/mixed.csv")

press <- function(formula, weights = rep(1, nrow(d))) {
  fit <- do.call(lm, list(as.formula(formula), d, weights = weights))
  errors <- resid(fit) / (1 - hatvalues(fit))
  list(formula = formula, mse = weighted.mean(errors^2, weights), se = sd(errors^2) / sqrt(nrow(d)))
}

# The column k has the values 1 to 4, which serve as folds.
by_fold <- function(loss) {
  losses <- sapply(1:4, function(fold) loss(d[d$k != fold, ], d[d$k == fold, ]))
  list(estimate = mean(losses), se = sd(losses) / 2)
}

answers <- list(
  press = lapply(c("y ~ x + z", "y ~ x * g + h", "y ~ poly(x, 3) + region", "y ~ 0 + u"), press),
  weighted_press = press("y ~ x + g", d$w),
  spline_mse = by_fold(function(train, test) {
    mean((test$y - predict(lm(y ~ ns(x, 4) + g, train), test))^2)
  }),
  logit_log_loss = by_fold(function(train, test) {
    fit <- glm(b ~ x + z + g, binomial, train, control = list(epsilon = 1e-14))
    -mean(dbinom(test$b, 1, predict(fit, test, type = "response"), log = TRUE))
  }),
  lda_error_rate = by_fold(function(train, test) {
    mean(predict(lda(three ~ x + z + u, train), test)$class != test$three)
  })
)
writeLines(toJSON(answers, digits = NA, auto_unbox = TRUE, pretty = TRUE), "tests/r/validation.json")
