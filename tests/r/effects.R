# Writes effects.json. Run from the project's root, after regression.R.
# Slopes come from predict() by Richardson's extrapolation, and their errors from a numeric Jacobian.
suppressMessages({library(jsonlite); library(sandwich); library(MASS); library(nnet)})
d <- read.csv("tests/data/mixed.csv", stringsAsFactors = TRUE)
slope <- function(f, h) (8 * (f(h) - f(-h)) - f(2 * h) + f(-2 * h)) / (12 * h)
fitted_by <- function(model, formula, options) {
  rows <- if (is.null(options$counts)) d else d[rep(seq_len(nrow(d)), d$k), ]
  rows$weight <- if (is.null(options$weights)) 1 else rows$w
  f <- as.formula(formula)
  fit <- switch(model,
    ols = lm(f, rows, weights = weight),
    robust = rlm(f, rows, maxit = 5000, acc = 1e-14),
    logit = glm(f, binomial, rows, start = coef(glm(f, binomial, rows, epsilon = 1e-14))),
    multinomial = multinom(f, rows, reltol = 1e-16, maxit = 5000, Hess = TRUE, trace = FALSE))
  list(fit = fit, rows = rows, coef = c(t(coef(fit))),
       vcov = if (is.null(options$vcov)) vcov(fit) else vcovHC(fit, type = options$vcov))
}
effects <- function(model, formula, variables, ...) {
  options <- list(...)
  found <- fitted_by(model, formula, options)
  right <- delete.response(terms(found$fit))
  average <- function(b, name, values) {
    rows <- found$rows
    rows[[name]] <- values
    frame <- model.frame(right, rows, xlev = found$fit$xlevels)
    x <- model.matrix(right, frame)
    eta <- x %*% matrix(b, ncol(x)) + if (is.null(model.offset(frame))) 0 else model.offset(frame)
    if (model == "multinomial") return(colMeans(prop.table(exp(cbind(0, eta)), 1)))
    mean(if (model == "logit") plogis(eta) else eta)
  }
  all_effects <- function(b) c(do.call(rbind, lapply(variables, function(name) {
    own <- found$rows[[name]]
    if (!is.factor(own) && name != "k" && !all(own %in% 0:1)) {
      return(slope(function(h) average(b, name, own + h), 1e-3 * sd(own)))
    }
    means <- do.call(rbind, lapply(sort(unique(own)), function(level) average(b, name, level)))
    sweep(means[-1, , drop = FALSE], 2, means[1, ])
  })))
  jacobian <- sapply(seq_along(found$coef), function(j) {
    unit <- seq_along(found$coef) == j
    slope(function(h) all_effects(found$coef + h * unit), 1e-2 * sqrt(found$vcov[j, j]))
  })
  list(model = model, formula = formula, options = options, estimate = all_effects(found$coef),
       std_error = sqrt(diag(jacobian %*% found$vcov %*% t(jacobian))))
}
# Each of `groups` is a crude model, and a coefficient comes from the first that has it.
crude <- function(model, response, groups, ...) {
  options <- list(...)
  alone <- lapply(paste(response, "~", groups), fitted_by, model = model, options = options)
  names <- unlist(lapply(alone, function(a) names(coef(a$fit))[-1]))
  first <- function(values) unname(unlist(values))[!duplicated(names)]
  list(model = model, formula = paste(response, "~", paste(groups, collapse = " + ")),
       options = options, estimate = first(lapply(alone, function(a) a$coef[-1])),
       std_error = first(lapply(alone, function(a) sqrt(diag(a$vcov))[-1])))
}
write_json(list(
  effects = list(
    effects("ols", "y ~ x * g + I(x^2) + log(w) + offset(u * x)", c("x", "g", "w")),
    effects("ols", "log(x) ~ poly(z, 3) * u + h", c("z", "u", "h"), weights = "w", vcov = "HC3"),
    effects("robust", "y ~ splines::ns(x, df = 3) + z:g", c("x", "z", "g")),
    effects("logit", "b ~ x * g + log1p(z) + factor(k)", c("x", "g", "z", "k")),
    effects("logit", "b ~ scale(x) * h + u", c("x", "h", "u"), counts = "k", vcov = "HC0"),
    effects("logit", "b ~ g + x + I(g == 'c'):x", c("g", "x")),
    effects("multinomial", "three ~ u * region + z", c("u", "region", "z")),
    effects("logit", "I(u > 0) ~ b * x + g", c("b", "x", "g")),
    effects("multinomial", "three ~ b + u + I(b * u)", c("b", "u"))),
  crude = list(
    crude("ols", "y", c("x + I(x^2)", "g", "z", "u", "z * u"), weights = "w", vcov = "HC3"),
    crude("robust", "y", c("poly(x, 2)", "h", "z")),
    crude("logit", "b", c("x + offset(u)", "g + offset(u)"), counts = "k"))
), "tests/r/effects.json", digits = NA, auto_unbox = TRUE)
