# Writes tests/data/mixed.csv and regression.json. Run from the project's root.
suppressMessages({library(jsonlite); library(sandwich); library(brglm2); library(nnet)})
set.seed(1)
n <- 400
d <- data.frame(
  x = round(rnorm(n, 50, 10), 3), z = round(rexp(n), 3), u = round(runif(n, -1, 1), 3),
  g = sample(c("a", "b", "c"), n, TRUE), h = sample(sprintf("h%02d", 1:9), n, TRUE),
  w = round(runif(n, 0.2, 3), 2), k = sample(1:4, n, TRUE), m = sample(3:12, n, TRUE),
  firm = sample(1:25, n, TRUE)
)
d$region <- ifelse(d$h < "h05", "north", "south")
d$y <- round(3 + 0.2 * d$x - d$z + (d$g == "b") + rnorm(n) * (1 + d$z) + d$firm %% 3, 3)
eta <- 0.06 * (d$x - 50) - 0.5 * d$z + (d$g == "c")
d$b <- rbinom(n, 1, plogis(eta))
d$s <- rbinom(n, d$m, plogis(eta))
d$three <- c("low", "mid", "top")[1 + rbinom(n, 2, plogis(eta))]
d$eight <- letters[1 + (rbinom(n, 7, plogis(eta)) + sample(0:7, n, TRUE) * rbinom(n, 1, 0.6)) %% 8]
write.csv(d, "tests/data/mixed.csv", row.names = FALSE)
repeated <- d[rep(seq_len(n), d$k), ]

covariance <- function(fit, options) {
  if (!is.null(options$cluster)) {
    rows <- if (is.null(options$counts)) d else repeated
    return(vcovCL(fit, cluster = rows[[options$cluster]], type = options$vcov))
  }
  if (is.null(options$vcov)) vcov(fit, complete = FALSE) else vcovHC(fit, type = options$vcov)
}
record <- function(model, formula, options, fit, glance) {
  errors <- coef(fit)
  errors[!is.na(errors)] <- sqrt(diag(covariance(fit, options)))
  list(model = model, formula = formula, options = options, estimate = I(unname(coef(fit))),
       std_error = I(unname(errors)), fitted = unname(fitted(fit))[!duplicated(
         sub("[.].*", "", names(fitted(fit))))][1:5],
       glance = c(glance, list(df_residual = df.residual(fit), deviance = deviance(fit),
                               log_likelihood = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit))))
}
ols <- function(formula, ...) {
  options <- list(...)
  rows <- if (is.null(options$counts)) d else repeated
  rows$weight <- if (is.null(options$weights)) 1 else rows$w
  fit <- lm(as.formula(formula), rows, weights = weight)
  s <- summary(fit)
  glance <- list(sigma = s$sigma)
  # R's R-squared counts an offset as explained, and is uncentred for `0 + factor`.
  if (!grepl("offset|0 \\+ [gh]", formula)) {
    glance <- c(glance, r_squared = s$r.squared, adj_r_squared = s$adj.r.squared)
    slopes <- setdiff(names(which(!is.na(coef(fit)))), "(Intercept)")
    if (length(slopes)) {
      b <- coef(fit)[slopes]
      v <- covariance(fit, options)[slopes, slopes]
      glance$statistic <- c(b %*% solve(v, b)) / length(b)
      if (!is.null(options$cluster)) {  # Hotelling's
        G <- length(unique(rows[[options$cluster]]))
        glance$statistic <- glance$statistic * (G - length(b)) / (G - 1)
      }
    }
  }
  record("ols", formula, options, fit, glance)
}
logit <- function(formula, ...) {
  options <- list(...)
  rows <- if (is.null(options$counts)) d else repeated
  f <- as.formula(if (is.null(options$trials)) formula else sub("^s", "cbind(s, m - s)", formula))
  if (is.null(options$firth)) {
    fit <- glm(f, binomial, rows, epsilon = 1e-14, maxit = 100)
    fit <- glm(f, binomial, rows, epsilon = 1e-14, start = coef(fit))
  } else {
    fit <- glm(f, binomial, rows, method = "brglmFit", type = "AS_mean", epsilon = 1e-12)
  }
  record("logit", formula, options, fit, list(null_deviance = fit$null.deviance))
}
multinomial <- function(formula, ...) {
  options <- list(...)
  rows <- if (is.null(options$counts)) d else repeated
  if (!is.null(options$baseline)) rows$three <- relevel(factor(rows$three), options$baseline)
  fit <- multinom(as.formula(formula), rows, reltol = 1e-16, maxit = 5000, Hess = TRUE, trace = FALSE)
  list(formula = formula, options = options, estimate = c(t(coef(fit))),
       std_error = unname(sqrt(diag(vcov(fit)))), deviance = deviance(fit), aic = AIC(fit))
}
answers <- list(
  fits = list(
    ols("y ~ x + z + g"), ols("y ~ 1"), ols("y ~ 0 + x + z"), ols("y ~ 0 + h + x"),
    ols("y ~ x * h + g * z"), ols("y ~ g * h"), ols("y ~ h / (x + z)"), ols("y ~ h + region + x"),
    ols("y ~ x + I(2 * x) + z"), ols("log(y + 10) ~ poly(x, 3):h"), ols("y ~ x + offset(2 * z)"),
    ols("y ~ x + h", weights = "w"), ols("y ~ x + h", counts = "k"),
    ols("y ~ 0 + x + u", weights = "w", counts = "k"), ols("b ~ x + g"),
    ols("y ~ x + h", vcov = "HC0"), ols("y ~ x + h", vcov = "HC1"),
    ols("y ~ x * h + g", vcov = "HC2"), ols("y ~ x + h + region", vcov = "HC3"),
    ols("y ~ x + g", vcov = "HC3", weights = "w", counts = "k"),
    ols("y ~ x + h", cluster = "firm"), ols("y ~ x + z", cluster = "h", weights = "w"),
    ols("y ~ x + g", cluster = "firm", counts = "k", vcov = "HC0"),
    logit("b ~ x + z + g"), logit("b ~ 1"), logit("b ~ 0 + x + z"), logit("b ~ 0 + h + x"),
    logit("b ~ x * h + g"), logit("b ~ x + offset(u)"), logit("b ~ 0 + x + offset(u)"),
    logit("b ~ x + h", counts = "k"), logit("s ~ x + z + h", trials = "m"),
    logit("s ~ x + offset(u)", trials = "m", counts = "k"),
    logit("b ~ x + h", solver = "gradient"), logit("s ~ x * z", trials = "m", solver = "gradient"),
    logit("b ~ x + h", vcov = "HC1"), logit("b ~ x + g", vcov = "HC3", counts = "k"),
    logit("s ~ x + g", vcov = "HC2", trials = "m"), logit("b ~ x + h", cluster = "firm"),
    logit("b ~ x + z + h", firth = TRUE), logit("b ~ x + g", firth = TRUE, counts = "k"),
    logit("s ~ x + g", firth = TRUE, trials = "m")
  ),
  multinomial = list(
    multinomial("three ~ u + z + g"), multinomial("three ~ u + h", baseline = "mid"),
    multinomial("three ~ 0 + u + z", counts = "k"), multinomial("eight ~ u + z", counts = "k")
  )
)
writeLines(toJSON(answers, digits = NA, auto_unbox = TRUE, na = "null"), "tests/r/regression.json")
