# Writes panels.json, and the made-up panel that it fits. Run from the project's root.
suppressMessages({library(jsonlite); library(sandwich); library(fixest); library(ordinal)})
setFixest_notes(FALSE)
set.seed(3)
d <- expand.grid(year = 2001:2008, firm = 1:90)
d <- d[runif(nrow(d)) < ifelse(d$firm %% 6 == 0, 0.15, 0.8), ]  # unbalanced, with singletons
n <- nrow(d)
level <- rnorm(90)[d$firm]
d <- transform(d, state = LETTERS[firm %% 12 + 1], manager = (firm + rbinom(n, 2, 0.3)) %/% 3,
               x = round(level + rnorm(n), 3), z = round(rnorm(n, 50, 5), 2),
               g = sample(c("a", "b", "c"), n, TRUE), w = round(runif(n, 0.5, 3), 2),
               founded = 1950 + firm %% 37)
eta <- with(d, 0.4 * x - 0.02 * (z - 50) + level + (year - 2004) / 10)
d <- transform(d, y = round(eta + rnorm(n) * (1 + (g == "a")), 3), k = rpois(n, exp(eta - 0.5)),
               b = rbinom(n, 1, plogis(eta)), cost = round(rgamma(n, 3, 3 / exp(eta)), 4) + 0.01)
write.csv(d, "tests/data/panel.csv", row.names = FALSE, quote = FALSE)
plain <- function(x) I(unname(as.vector(x)))

# Where some contrast keeps under 5% of the mean one-way variance, none keeps less than all of it.
repair <- function(whole, one_way) {
  root <- chol(one_way)
  kept <- eigen(solve(t(root), t(solve(t(root), whole))), TRUE)
  repaired <- min(kept$values) < 0.05
  if (repaired) whole <- crossprod(sqrt(pmax(kept$values, 1)) * t(kept$vectors) %*% root)
  list(vcov = whole, repaired = repaired)
}

absorbed <- function(formula, options = list(), family = NULL) {
  theirs <- as.formula(gsub("state:year", "state^year", formula))
  weights <- if (!is.null(options$weights)) d$w
  fit <- if (is.null(family)) feols(theirs, d, weights = weights, fixef.tol = 1e-11) else
    feglm(theirs, d, family, weights = weights, fixef.tol = 1e-11, glm.tol = 3e-13, glm.iter = 500)
  errors <- function(vcov) {
    table <- suppressWarnings(coeftable(fit, vcov))
    list(std_error = plain(table[, 2]), p_value = plain(table[, 4]))
  }
  # fixest's covariance, but with the repair above, and t on G - 1 in every family.
  clustered <- function(...) {
    by <- c(...)
    whole <- suppressWarnings(vcov(fit, reformulate(by), vcov_fix = FALSE))
    if (length(by) > 1) {
      raw <- function(by) suppressWarnings(vcov(fit, reformulate(by), vcov_fix = FALSE,
                                                ssc = ssc(K.adj = FALSE, G.adj = FALSE)))
      added <- lapply(c(by, if (length(by) == 3) paste(by, collapse = "^")), raw)
      whole <- repair(whole, Reduce(`+`, added) / length(by) * whole[1] / raw(by)[1])$vcov
    }
    G <- min(sapply(d[obs(fit), by, drop = FALSE], function(x) length(unique(x))))
    se <- sqrt(diag(whole))
    list(std_error = plain(se), p_value = plain(2 * pt(-abs(coef(fit) / se), G - 1)))
  }
  list(formula = formula, options = options, estimate = plain(coef(fit)), nobs = nobs(fit),
       levels = plain(fit$fixef_sizes), fitted = plain(head(fitted(fit), 20)),
       glance = if (is.null(family))
         list(r_squared = r2(fit, "r2"), adj_r_squared = r2(fit, "ar2"),
              within_r_squared = r2(fit, "wr2")) else list(deviance = deviance(fit)),
       errors = list(classical = errors("iid"), HC1 = errors("hetero"), firm = clustered("firm"),
                     state = clustered("state"), "firm year" = clustered("firm", "year"),
                     "state year manager" = clustered("state", "year", "manager")))
}
glm_of <- function(family, ...) list(model = "glm", family = family, ...)
fits <- list(
  one = absorbed("y ~ x + z | firm"),
  two = absorbed("y ~ x * g + z | firm + year"),
  weighted = absorbed("y ~ x + z + offset(w) | year + firm", list(weights = "w")),
  movers = absorbed("y ~ x + z | firm + manager + year"),
  cells = absorbed("y ~ x + z | firm + year + state:year"),
  poisson = absorbed("k ~ x + z + offset(log(w)) | firm + year", list(model = "poisson"), "poisson"),
  quasipoisson = absorbed("k ~ x + g | firm + year", glm_of("quasipoisson", weights = "w"), "quasipoisson"),
  logit = absorbed("b ~ x + z | firm + year", list(model = "logit"), "binomial"),
  probit = absorbed("b ~ x | firm + year", glm_of("binomial", link = "probit"), binomial("probit")),
  gamma = absorbed("cost ~ x + z | firm + year", glm_of("gamma"), Gamma("log")))
effects <- lapply(fixef(feols(y ~ x + z | firm + year, d, fixef.tol = 1e-11), fixef.tol = 1e-11), as.list)

cars <- read.csv("src/betahat/sources/data/auto.csv.gz")
tight <- glm.control(epsilon = 1e-15, maxit = 100)
dependent <- function(fit, formula, options) {
  errors <- function(vcov) plain(sqrt(diag(vcov)))
  groupings <- list(cars$year, cars$cylinders, paste(cars$year, cars$cylinders))
  combined <- function(each) repair(each[[1]] + each[[2]] - each[[3]], (each[[1]] + each[[2]]) / 2)
  two_way <- combined(lapply(groupings, function(g) vcovCL(fit, g, cadjust = FALSE) * 5 / 4))  # smaller G
  # vcovCL's HC3 is the jackknife only for equal weights, so the rows are scaled to have those.
  root <- sqrt(if (is.null(weights(fit, "working"))) 1 else weights(fit, "working"))
  scaled <- lm(I(root * resid(fit, "working")) ~ 0 + I(root * model.matrix(fit)))
  list(formula = formula, options = options,
       lags_0 = errors(NeweyWest(fit, 0, prewhite = FALSE)),
       lags_7 = errors(NeweyWest(fit, 7, prewhite = FALSE)),
       lags_chosen = errors(NeweyWest(fit, prewhite = FALSE)),
       jackknife = errors(vcovCL(scaled, cars$year, "HC3")),
       two_way_jackknife = errors(combined(lapply(groupings, function(g) vcovCL(scaled, g, "HC3")))$vcov),
       two_way = errors(two_way$vcov),
       repaired = two_way$repaired)
}
series <- list(
  ols = dependent(lm(mpg ~ weight + acceleration, cars), "mpg ~ weight + acceleration", list()),
  weighted = dependent(lm(mpg ~ poly(weight, 3) + acceleration + horsepower, cars, weights = origin),
                       "mpg ~ poly(weight, 3) + acceleration + horsepower", list(weights = "origin")),
  poisson = dependent(glm(horsepower ~ weight + mpg, poisson, cars, control = tight),
                      "horsepower ~ weight + mpg", list(model = "poisson")),
  logit = dependent(glm(origin == 1 ~ mpg + acceleration, binomial, cars, control = tight),
                    "origin == 1 ~ mpg + acceleration", list(model = "logit")))
ordered <- clm(factor(origin) ~ mpg + acceleration, data = cars, gradTol = 1e-10)
write_json(list(fits = fits, effects = effects, series = series,
                ordinal = plain(sqrt(diag(NeweyWest(ordered, 4, prewhite = FALSE)))[c(3, 4, 1, 2)])),
           "tests/r/panels.json", digits = 11, auto_unbox = TRUE)
