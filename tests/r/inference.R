# Writes inference.json from tests/data/mixed.csv. Run from the project's root.
suppressMessages({library(jsonlite); library(sandwich); library(car); library(lmtest); library(nnet)})
d <- read.csv("tests/data/mixed.csv", stringsAsFactors = TRUE)
tight <- glm.control(epsilon = 1e-14, maxit = 200)
# A second fit from the first one's answer has its weights at the final estimate.
logit <- function(formula, data = d) {
  first <- do.call(glm, list(formula, binomial, quote(data), control = tight))
  do.call(glm, list(formula, binomial, quote(data), start = coef(first), control = tight))
}
shown <- seq(1, 400, by = 37)
out <- list()

diagnose <- function(fit, ...) lapply(list(
  fitted = fitted(fit), resid = residuals(fit), hat = hatvalues(fit), std_resid = rstandard(fit),
  student_resid = rstudent(fit), cooks_d = cooks.distance(fit), ...
), function(values) unname(values[shown]))
plain <- lm(y ~ x + z * g + h, d)
weighted <- lm(y ~ x + z * g + h, d, weights = w)
binary <- logit(b ~ x + z * g)
grouped <- logit(cbind(s, m - s) ~ x + z * g)
out$augment <- list(
  plain = diagnose(plain), weighted = diagnose(weighted), aliased = diagnose(lm(y ~ h + region + x, d)),
  binary = diagnose(binary, pearson_resid = residuals(binary, "pearson")),
  grouped = diagnose(grouped, pearson_resid = residuals(grouped, "pearson"))
)

new <- d[shown, ]
link <- predict(binary, new, se.fit = TRUE)
x <- model.matrix(plain)[shown, ]
around <- function(value, margin) unname(cbind(value, value - margin, value + margin))
out$intervals <- list(
  confidence = unname(predict(weighted, new, interval = "confidence", level = 0.9)),
  prediction = unname(predict(weighted, new, interval = "prediction", level = 0.9, weights = new$w)),
  clustered = around(predict(plain, new), qt(0.95, 24) * sqrt(diag(x %*% vcovCL(plain, d$firm) %*% t(x)))),
  binary = plogis(around(link$fit, qnorm(0.95) * link$se.fit))
)
inflation <- function(fit) unname(suppressMessages(vif(fit))[, c(2, 1, 3)])
out$vif <- list(plain = inflation(plain), weighted = inflation(weighted), binary = inflation(binary))

last <- function(table) unname(unlist(table[2, ncol(table) - 1:0]))
hypotheses <- c("2*x - z = 1", "gb = gc", "z:gb = 0")
out$test <- list(
  plain = last(linearHypothesis(plain, hypotheses)),
  hc3 = last(linearHypothesis(plain, hypotheses, vcov. = vcovHC(plain, "HC3"))),
  binary = last(linearHypothesis(binary, hypotheses))
)
ellipse <- function(fit) unname(confidenceEllipse(fit, which.coef = 2:3, draw = FALSE, segments = 8))
# car takes F for a glm too, but z statistics go with chi-squared.
by_chisq <- function(fit) {
  unname(car::ellipse(coef(fit)[2:3], vcov(fit)[2:3, 2:3], sqrt(qchisq(0.95, 2)), draw = FALSE, segments = 8))
}
out$region <- list(plain = ellipse(plain), binary = by_chisq(binary))

columns <- function(table, ...) unname(as.matrix(as.data.frame(table)[, c(...)]))
hc3 <- function(fit) vcovHC(fit, "HC3")
line <- lm(y ~ x, d)
classes <- function(formula) do.call(multinom, list(formula, quote(d), trace = FALSE, reltol = 1e-15, maxit = 2000))
three <- classes(three ~ x + z * g)
out$models <- list(
  plain = columns(anova(line, lm(y ~ x + g, d), plain), 1, 2, 3, 5, 6),
  binary = columns(anova(logit(b ~ x), binary, test = "LRT"), 1, 2, 3, 4, 5),
  hc3 = last(waldtest(line, plain, vcov = hc3)),
  hc3_cubic = last(waldtest(line, lm(y ~ x + I(x^2) + I(x^3), d), vcov = hc3)),
  three = deviance(classes(three ~ x)) - deviance(three)
)
no_intercept <- lm(y ~ 0 + g + x * z, d)
out$terms <- list(
  "weighted sequential" = columns(anova(weighted), 1, 2, 4, 5),
  "weighted II" = columns(Anova(weighted), 2, 1, 3, 4),
  "no_intercept sequential" = columns(anova(no_intercept), 1, 2, 4, 5),
  "no_intercept II" = columns(Anova(no_intercept), 2, 1, 3, 4),
  "aliased II" = columns(suppressMessages(Anova(lm(y ~ h + region + x, d))), 2, 1, 3, 4),
  "binary sequential" = columns(anova(binary, test = "LRT")[-1, ], 1, 2, 2, 5),
  "binary II" = columns(Anova(logit(b ~ x + z * g), test.statistic = "LR"), 2, 1, 1, 3),
  "grouped sequential" = columns(anova(grouped, test = "LRT")[-1, ], 1, 2, 2, 5),
  "three II" = columns(Anova(three), 2, 1, 1, 3)
)
out$robust_terms <- columns(suppressMessages(Anova(plain, vcov. = hc3(plain)))[1:5, ], 1, 2, 3)

# confint interpolates a spline, so the ends are also found by root-finding on refits.
profile_end <- function(loss, j, range) uniroot(function(t) loss(j, t) - qchisq(0.95, 1), range, tol = 1e-11)$root
by_offset <- function(fit) function(j, t) {
  x <- model.matrix(fit)
  refit <- suppressWarnings(glm.fit(x[, -j], fit$y, offset = t * x[, j], family = binomial(), control = tight))
  refit$deviance - deviance(fit)
}
both_ends <- function(loss, estimate, reach, which = seq_along(estimate)) t(sapply(which, function(j) c(
  profile_end(loss, j, estimate[j] - c(reach[j], 0)), profile_end(loss, j, estimate[j] + c(0, reach[j]))
)))
few <- d[1:60, ]
few$cut <- ifelse(few$g == "c", 1, few$b)
small <- logit(b ~ x + g, few)
separated <- suppressWarnings(glm(cut ~ x + g, binomial, few, control = glm.control(1e-12, 200)))
x <- model.matrix(separated)
penalised <- function(beta) {
  p <- plogis(drop(x %*% beta))
  -2 * sum(dbinom(few$cut, 1, p, log = TRUE)) - determinant(crossprod(x * sqrt(p * (1 - p))))$modulus[1]
}
firth <- nlminb(rep(0, 4), penalised, control = list(rel.tol = 1e-14))
firth_loss <- function(j, t) {
  nlminb(firth$par[-j], function(rest) penalised(append(rest, t, j - 1)), control = list(rel.tol = 1e-14))$objective - firth$objective
}
out$profile <- list(
  small = both_ends(by_offset(small), coef(small), 3 * sqrt(diag(vcov(small)))),
  grouped = unname(suppressMessages(confint(grouped))),
  finite = both_ends(by_offset(separated), coef(separated), 3 * sqrt(diag(vcov(separated))), 1:3),
  endless = profile_end(by_offset(separated), 4, c(0, 6)),
  firth = both_ends(firth_loss, firth$par, c(6, 0.15, 3, 7))
)
write_json(out, "tests/r/inference.json", digits = NA, auto_unbox = TRUE, na = "null")
