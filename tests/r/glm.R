# Writes glm.json, from the bundled Carseats table. Run from the project's root.
suppressMessages({library(jsonlite); library(MASS); library(sandwich); library(statmod)
                  library(ordinal); library(survey); library(nnet)})
d <- read.csv("src/betahat/sources/data/carseats.csv.gz")
d <- transform(d, share = Advertising / 30, thirty = 30, store = seq_len(nrow(d)) %% 40,
               Shelf = factor(ShelveLoc, c("Bad", "Medium", "Good"), ordered = TRUE),
               US = factor(US))
tight <- glm.control(epsilon = 1e-15, maxit = 1000)
plain <- function(x) I(unname(x))
some <- 1:12

# rstudent takes the negative binomial's dispersion as unknown, though its summary does not.
studentised <- function(fit) rstudent(fit) * if (is.null(fit$theta)) 1 else influence(fit)$sigma

describe <- function(fit, formula, options) {
  table <- coef(summary(fit))
  link <- predict(fit, d[some, ], se.fit = TRUE)
  list(formula = formula, options = options, estimate = plain(table[, 1]),
       std_error = plain(table[, 2]), p_value = plain(table[, 4]),
       glance = list(deviance = deviance(fit), null_deviance = fit$null.deviance, aic = AIC(fit)),
       dispersion = summary(fit)$dispersion, theta = c(fit$theta, fit$SE.theta),
       link_error = plain(link$se.fit),
       rows = lapply(list(fitted = fitted(fit), resid = resid(fit), hat = hatvalues(fit),
                          pearson_resid = resid(fit, "pearson"), std_resid = rstandard(fit),
                          student_resid = studentised(fit), cooks_d = cooks.distance(fit)),
                     function(x) plain(x[some])),
       HC0 = plain(sqrt(diag(vcovHC(fit, "HC0")))), HC3 = plain(sqrt(diag(vcovHC(fit, "HC3")))),
       clustered = plain(sqrt(diag(vcovCL(fit, d$store, type = "HC0")))))
}

families <- list(gaussian = gaussian, binomial = binomial, quasibinomial = quasibinomial,
                 poisson = poisson, quasipoisson = quasipoisson, gamma = Gamma,
                 inverse_gaussian = inverse.gaussian)
record <- function(formula, name, link, weights = NULL, power = NULL, trials = NULL) {
  options <- c(list(family = name, link = link), weights = weights, power = power, trials = trials)
  in_r <- as.formula(if (is.null(trials)) formula else sub("(.*) ~", "cbind(\\1, 30 - \\1) ~", formula))
  d$w <- if (is.null(weights)) 1 else d[[weights]]
  if (name == "negative_binomial") {
    fit <- eval(bquote(glm.nb(in_r, d, weights = w, link = .(as.name(link)),
                              control = glm.control(epsilon = 1e-13, maxit = 500))))
    # glm.nb's own error of theta is one loose iteration old.
    fit$SE.theta <- attr(theta.ml(fit$y, fitted(fit), weights = d$w, eps = 1e-12, limit = 100), "SE")
    return(describe(fit, formula, options))
  }
  family <- if (name == "tweedie") {
    tweedie(power, c(log = 0, identity = 1, inverse = -1, sqrt = 0.5)[[link]])
  } else families[[name]](make.link(link))
  start <- NULL
  if (grepl("binomial", name) && link %in% c("log", "identity")) start <- c(family$linkfun(0.6), 0, 0)
  fit <- glm(in_r, family, d, weights = w, control = tight, start = start)
  # Once more from the answer, as R's errors are one iteration old.
  describe(glm(in_r, family, d, weights = w, control = tight, start = coef(fit)), formula, options)
}

fits <- list()
add <- function(...) fits[[length(fits) + 1]] <<- record(...)
for (link in c("log", "identity", "inverse", "sqrt")) {
  for (name in c("gaussian", "gamma", "inverse_gaussian", "poisson", "quasipoisson")) {
    add("Price ~ CompPrice + Sales + ShelveLoc", name, link)
  }
  add("Advertising ~ Population + Urban", "tweedie", link, power = 1.4)
  if (link != "inverse") add("Population ~ Advertising + Urban", "negative_binomial", link)
}
for (link in c("logit", "probit", "cloglog", "log", "identity")) {
  for (name in c("binomial", "quasibinomial")) add("US ~ Income + Urban", name, link)
  add("Advertising ~ Income + Urban", "binomial", link, trials = "thirty")
}
for (name in c("gaussian", "gamma", "inverse_gaussian", "poisson", "negative_binomial")) {
  add("Population ~ Income + US + offset(log(Age))", name, "log", weights = "Education")
}
add("Population ~ 0 + Income + Age", "gamma", "log")
add("Price ~ Sales", "tweedie", "log", power = 3.5)
add("share ~ Income + US", "quasibinomial", "logit")
add("share ~ Income + US", "binomial", "logit", weights = "thirty")

surveys <- lapply(list(~1, ~store), function(ids) {
  design <- svydesign(ids, weights = ~Population, data = d)
  logit <- svyglm(US ~ Income + Sales, design, family = quasibinomial, control = tight)
  list(estimate = plain(coef(logit)), std_error = plain(SE(logit)))
})

ordinals <- list()
for (link in c("logit", "probit", "cloglog")) {
  for (formula in c("Shelf ~ Sales + Price + US", "Shelf ~ Sales + offset(Age / 100)",
                    "Education ~ Income + Urban")) {
    rows <- transform(d, Education = factor(Education, ordered = TRUE))
    fit <- clm(as.formula(formula), data = rows, link = link, control = list(gradTol = 1e-9))
    order <- c(names(fit$beta), names(fit$alpha))
    new <- rows[some, !names(rows) %in% c("Shelf", "Education")]
    ordinals[[length(ordinals) + 1]] <- list(
      formula = formula, link = link, estimate = plain(coef(fit)[order]),
      std_error = plain(sqrt(diag(vcov(fit)))[order]), aic = AIC(fit),
      probabilities = if (!grepl("offset", formula)) unname(predict(fit, new)$fit),
      HC0 = if (!grepl("offset", formula)) plain(sqrt(diag(sandwich(fit)))[order]),
      clustered = if (!grepl("offset", formula)) plain(sqrt(diag(vcovCL(fit, d$store)))[order]))
  }
}
write_json(list(fits = fits, surveys = surveys, ordinals = ordinals), "tests/r/glm.json",
           digits = 11, auto_unbox = TRUE, na = "null", null = "null")
