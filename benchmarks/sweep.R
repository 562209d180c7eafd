# R's answers for the tasks that sweep.py wrote to the folder given as the argument.
suppressMessages({library(jsonlite); library(MASS); library(nnet); library(e1071); library(survival)})
folder <- commandArgs(TRUE)[1]
fixest::setFixest_notes(FALSE)
fixest::setFixest_nthreads(1)
if (requireNamespace("glmnet", quietly = TRUE))
  invisible(glmnet::glmnet.control(fdev = 0, devmax = 1, thresh = 1e-22, maxit = 1e6, epsnr = 1e-14,
                                   mxitnr = 200))
errors <- function(fit) unname(sqrt(diag(vcov(fit))))
neighbours <- function(d, k = 5) {
  columns <- lapply(d[-1], function(x) {
    if (is.factor(x)) outer(x, levels(x), "==") + 0 else if (sd(x) > 0) scale(x)
  })
  distances <- as.matrix(dist(do.call(cbind, columns)))[1:min(nrow(d), 50), ]
  sizes <- sapply(d[-1], function(x) if (is.factor(x) || sd(x) == 0) 1 else max(abs(x)) / sd(x))
  t(apply(distances, 1, function(row) row <= sort(row)[k] + 1e-14 * max(sizes))) + 0
}
family_of <- function(family, link = NULL, power = NULL) {
  if (family == "tweedie") return(statmod::tweedie(power, 0))
  name <- switch(family, gamma = "Gamma", inverse_gaussian = "inverse.gaussian", family)
  do.call(name, as.list(link))
}
# A tight tolerance also turns off glm's test for collinearity, so that is done beforehand.
independent_columns <- function(d) {
  x <- model.matrix(y ~ ., d)
  kept <- with(qr(x), seq_len(ncol(x)) %in% pivot[seq_len(rank)])
  list(x = x[, kept, drop = FALSE], widen = function(v) replace(rep(NA, ncol(x)), kept, v))
}
standardized <- function(d) {
  d[-1] <- lapply(d[-1], function(x) if (is.numeric(x)) c(scale(x, scale = sd(x) > 0)) else x)
  d
}
# glm holds probabilities 2e-16 from 0 and 1. This is its deviance without that.
exact_deviance <- function(fit) {
  eta <- fit$linear.predictors
  logs <- switch(fit$family$link,
    logit = plogis(ifelse(fit$y, eta, -eta), log.p = TRUE),
    probit = pnorm(ifelse(fit$y, eta, -eta), log.p = TRUE),
    cloglog = ifelse(fit$y, log(-expm1(-exp(eta))), -exp(eta)))
  if (fit$family$family == "binomial" && length(logs)) min(-2 * sum(logs), 1e300) else deviance(fit)
}
# A logit conditional on the successes in each level of the last column.
conditional_logit <- function(d, clustered) {
  d <- d[ave(d$y, d[[ncol(d)]], FUN = function(y) length(unique(y))) > 1, ]
  level <- factor(d[[ncol(d)]])
  if (clustered && nlevels(level) < 2) stop("one cluster")
  x <- model.matrix(y ~ ., d[-ncol(d)])[, -1, drop = FALSE]
  within <- apply(x, 2, function(v) v - v[match(level, level)])  # exactly zero if constant
  kept <- with(qr(within), seq_len(ncol(x)) %in% pivot[seq_len(rank)])
  widen <- function(v) replace(rep(NA, ncol(x)), kept, v)
  x <- within[, kept, drop = FALSE]
  fit <- clogit(d$y ~ x + strata(level), method = "exact",
                control = coxph.control(eps = 1e-12, toler.chol = 1e-14, iter.max = 100))
  covariance <- vcov(fit)
  if (clustered) {
    # survival has no exact scores. These come from the sums over all sets of 0, 1... rows.
    score <- function(rows) {
      k <- sum(d$y[rows])
      eta <- x[rows, , drop = FALSE] %*% ifelse(is.na(coef(fit)), 0, coef(fit))
      odds <- exp(eta - sort(eta, TRUE)[k])
      sums <- rbind(c(1, numeric(ncol(x))), matrix(0, k, 1 + ncol(x)))  # then their gradients
      for (i in seq_along(rows)) {
        fewer <- head(sums, k)
        sums[-1, ] <- sums[-1, ] + odds[i] * (fewer + fewer[, 1] %o% c(0, x[rows[i], ]))
        sums <- sums / max(sums[, 1])
      }
      d$y[rows] %*% x[rows, , drop = FALSE] - sums[k + 1, -1] / sums[k + 1, 1]
    }
    scores <- do.call(rbind, lapply(split(seq_along(level), level), score))
    covariance <- nlevels(level) / (nlevels(level) - 1) * crossprod(scores %*% covariance)
  }
  # With separation, clogit's sums underflow, and can give a likelihood above one.
  list(coef = widen(coef(fit)), std_error = widen(sqrt(diag(covariance))), n_obs = nrow(d),
       deviance = max(-2 * fit$loglik[2], 0), conditional = 1)
}
# The first 50 rows' figures stand for all.
first <- function(x) head(c(x), 50)
# Figures named careful_ are those before them, worked out again where R loses digits.
models <- list(
  ols = function(d) {
    fit <- lm(y ~ ., d)
    list(coef = unname(coef(fit)), std_error = errors(fit), deviance = deviance(fit))
  },
  robust = function(d) {
    fit <- rlm(y ~ ., d, acc = 1e-13, maxit = 5000)
    if (!fit$converged) stop("no convergence")
    list(coef = unname(coef(fit)), std_error = unname(coef(summary(fit))[, 2]))
  },
  quantile = function(d, tau) {
    columns <- independent_columns(d)
    x <- columns$x
    fit <- quantreg::rq(d$y ~ 0 + x, tau)
    tied <- FALSE  # whether the fits from which the errors come have other solutions
    errors <- withCallingHandlers(
      tryCatch(coef(summary(fit, se = "nid"))[, 2], error = function(e) NA),
      warning = function(w) tied <<- tied || grepl("nonunique", conditionMessage(w)))
    # The same errors from orthonormal columns, with nothing taken from the gaps between the fits.
    factors <- qr(x, tol = 0)
    q <- qr.Q(factors)
    h <- quantreg::bandwidth.rq(tau, nrow(d))
    while (h > min(tau, 1 - tau)) h <- h / 2
    beside <- function(by) quantreg::rq.fit(q, d$y, tau + by)$coefficients
    gaps <- c(q %*% (beside(h) - beside(-h)))
    densities <- ifelse(gaps > 1e-9 * sd(d$y), 2 * h / gaps, 0)
    shifts <- tryCatch(backsolve(qr.R(factors), solve(crossprod(q, densities * q))),
                       error = function(e) matrix(NA))
    list(coef = columns$widen(coef(fit)), std_error = columns$widen(errors),
         careful_std_error = columns$widen(sqrt(tau * (1 - tau) * rowSums(shifts^2))),
         pinball = fit$rho / nrow(d), tied = tied + 0)
  },
  logit = function(d) {
    fit <- glm(y ~ ., binomial, d, epsilon = 1e-10, maxit = 100)
    start <- ifelse(is.na(coef(fit)), 0, coef(fit))
    fit <- glm(y ~ ., binomial, d, epsilon = 1e-10, maxit = 100, start = start)
    x <- model.matrix(fit)
    x[, is.na(coef(fit))] <- 0
    exact <- lm.wfit(x, fit$y, dlogis(fit$linear.predictors) + 1e-300, tol = 1e-13)
    variances <- diag(chol2inv(exact$qr$qr, exact$rank))
    list(coef = unname(coef(fit)), std_error = errors(fit), deviance = deviance(fit),
         careful_std_error = sqrt(variances)[order(exact$qr$pivot)],
         careful_deviance = exact_deviance(fit))
  },
  multinomial = function(d) {
    # nnet's search needs standardised columns; probabilities do not depend on them.
    d <- standardized(d)
    fit <- multinom(y ~ ., d, reltol = 1e-15, abstol = 1e-12, maxit = 3000, trace = FALSE)
    list(deviance = deviance(fit))
  },
  lda = function(d) list(proba = head(predict(lda(y ~ ., d), d)$posterior, 50)),
  qda = function(d) list(proba = head(predict(qda(y ~ ., d), d)$posterior, 50)),
  naive_bayes = function(d) {
    fit <- naiveBayes(y ~ ., d, laplace = 1)
    list(proba = predict(fit, head(d, 50), type = "raw", threshold = 1e-320))
  },
  knn = function(d) list(proba = prop.table(neighbours(d) %*% outer(d$y, levels(d$y), "=="), 1)),
  knn_regression = function(d) list(predict = c(prop.table(neighbours(d), 1) %*% d$y)),
  glm = function(d, family, ...) {
    columns <- independent_columns(d)
    x <- columns$x
    y <- if (is.factor(d$y)) as.integer(d$y) - 1 else d$y
    if (family == "negative_binomial") {
      # glm.nb's theta runs off without end if the counts are no more varied than Poisson's.
      theta <- glm.nb(y ~ 0 + x, control = glm.control(1e-12, 40))$theta
      fit <- glm(y ~ 0 + x, negative.binomial(theta), epsilon = 1e-15, maxit = 100)
      return(list(coef = columns$widen(coef(fit)),
                  std_error = columns$widen(sqrt(diag(vcov(fit, dispersion = 1)))),
                  objective = -2 * sum(dnbinom(y, theta, mu = fitted(fit), log = TRUE))))
    }
    family <- family_of(family, ...)
    from <- function(start) glm(y ~ 0 + x, family, start = start, epsilon = 1e-15, maxit = 100)
    flat <- c(family$linkfun(mean(y)), numeric(ncol(x) - 1))
    fit <- tryCatch(from(NULL), error = function(e) from(flat))
    fit <- tryCatch(from(coef(fit)), error = function(e) fit)
    list(coef = columns$widen(coef(fit)), std_error = columns$widen(errors(fit)),
         deviance = deviance(fit), objective = exact_deviance(fit),
         careful_deviance = exact_deviance(fit), overshoot = max(fitted(fit)) / max(y))
  },
  ordinal = function(d, link) {
    fit <- ordinal::clm(y ~ ., data = d, link = link, control = list(gradTol = 1e-9, relTol = 1e-9))
    slopes_first <- c(names(fit$beta), names(fit$alpha))
    table <- coef(summary(fit))[slopes_first, , drop = FALSE]
    list(coef = table[, 1], std_error = table[, 2], objective = -2 * fit$logLik)
  },
  elastic_net = function(d, family, mix) {
    # As in betahat, a factor of over two levels has a column for each, with a spread of 1/2.
    deviation <- function(v) sqrt(mean((v - mean(v))^2))
    columns <- lapply(d[-1], function(v) {
      if (is.factor(v)) outer(v, if (nlevels(v) > 2) levels(v) else levels(v)[-1], "==") + 0 else cbind(v)
    })
    spread <- unlist(lapply(columns, function(v) if (ncol(v) == 1) deviation(v) else rep(0.5, ncol(v))))
    x <- cbind(scale(do.call(cbind, columns), TRUE, spread + (spread == 0)), 0)  # two at least
    path <- function(...) glmnet::glmnet(x, d$y, family, alpha = mix, standardize = FALSE, ...)
    penalties <- path(nlambda = 3, lambda.min.ratio = 0.5)$lambda[2] * 0.5^(0:(if (mix) 5 else 13))
    fit <- path(lambda = penalties)
    last <- length(fit$lambda)
    slopes <- if (is.list(fit$beta)) sapply(fit$beta, function(b) b[, last]) else fit$beta[, last]
    unit <- if (family == "gaussian") deviation(d$y) else 1
    sizes <- abs(slopes)
    charge <- fit$lambda[last] * sum(mix * sizes + (1 - mix) * sizes^2 / 2 / unit)
    predicted <- predict(fit, head(x, 50), fit$lambda[last], type = "response")
    list(penalty = fit$lambda[last], spread = spread, unit = unit, predict = predicted,
         objective = deviance(fit)[last] + 2 * nrow(d) * charge)
  },
  absorbed = function(d, family, link, effects, clustered) {
    if (is.factor(d$y)) d$y <- as.integer(d$y) - 1
    if (family == "binomial" && effects == 1 && nrow(d) < 30 * length(unique(d[[ncol(d)]])))
      return(conditional_logit(d, clustered))
    factors <- tail(names(d), effects)
    slopes <- setdiff(names(d)[-1], factors)
    # A copy, since fixest overlooks other nested factors if the clusters are one by name.
    d$cluster <- d[[factors[1]]]
    vcov <- if (clustered) ~cluster else "iid"
    fitted_to <- function(slopes) {
      formula <- as.formula(paste("y ~", paste(slopes, collapse = "+"), "|",
                                  paste(factors, collapse = "+")))
      if (family == "gaussian") fixest::feols(formula, d, vcov, fixef.tol = 1e-11) else
        fixest::feglm(formula, d, family_of(family, link), vcov, fixef.tol = 1e-11, glm.tol = 3e-13,
                      glm.iter = 100)
    }
    fit <- fitted_to(slopes)
    x <- model.matrix(reformulate(slopes), d)[, -1, drop = FALSE]
    columns <- colnames(x)
    deviance <- if (family == "gaussian") fit$ssr else fit$deviance
    # fixest's repair raises eigenvalues to 1e-16, whatever the columns' units.
    covariance <- function(fit) stats::vcov(fit, vcov = vcov, vcov_fix = FALSE)
    figures <- list(coef = coef(fit)[columns], std_error = sqrt(diag(covariance(fit)))[columns],
                    n_obs = nobs(fit), deviance = deviance, objective = deviance)
    if (anyNA(figures$coef) || kappa(scale(x)) < 1e5) return(figures)
    back <- solve(qr.R(qr(scale(x, scale = FALSE), tol = 0)), tol = 0)
    d[orthogonal <- paste0("q", seq_along(columns))] <- scale(x, scale = FALSE) %*% back
    fit <- fitted_to(orthogonal)
    if (length(coef(fit)) < length(columns)) return(figures)
    c(figures, list(careful_coef = back %*% coef(fit),
                    careful_std_error = sqrt(diag(back %*% covariance(fit) %*% t(back)))))
  },
  survey = function(d, family, clustered) {
    roles <- c("w", "stratum", if (clustered) "psu")
    design <- setNames(tail(as.list(d), length(roles)), roles)
    d <- d[seq_len(ncol(d) - length(roles))]
    columns <- independent_columns(d)
    rows <- data.frame(design, y = if (is.factor(d$y)) as.integer(d$y) - 1 else d$y)
    rows$x <- columns$x
    drawn <- survey::svydesign(if (clustered) ~psu else ~1, strata = ~stratum, weights = ~w,
                               nest = TRUE, data = rows)
    theirs <- switch(family, gaussian = gaussian(), poisson = quasipoisson(), quasibinomial())
    fit <- survey::svyglm(y ~ 0 + x, drawn, family = theirs, epsilon = 1e-13, maxit = 100)
    list(coef = columns$widen(coef(fit)), std_error = columns$widen(errors(fit)),
         deviance = deviance(fit), objective = sum(theirs$dev.resids(rows$y, fitted(fit), 1)))
  },
  iv = function(d, formula, vcov = "iid") {
    fit <- fixest::feols(as.formula(formula), d, vcov, fixef.tol = 1e-11, collin.tol = 1e-13)
    exogenous <- as.formula(sub("\\|.*", "", formula))
    columns <- c(colnames(model.matrix(exogenous, d)), "fit_x1")
    if (length(fit$fixef_vars)) columns <- columns[-1]
    covariance <- stats::vcov(fit, vcov = vcov, vcov_fix = FALSE)
    figures <- list(coef = coef(fit)[columns], std_error = sqrt(diag(covariance))[columns],
                    n_obs = nobs(fit))
    if (length(fit$fixef_vars)) return(figures)
    # Both stages by QR, where fixest solves the normal equations.
    w <- model.matrix(exogenous, d)
    instruments <- qr(cbind(w, as.matrix(d[c("x2", "x3")])), tol = 1e-10)
    second <- lm.fit(cbind(w, qr.fitted(instruments, d$x1)), d$y, tol = 1e-10)
    kept <- !is.na(coef(second))
    residuals <- c(d$y - cbind(w, d$x1)[, kept] %*% coef(second)[kept])
    squares <- if (vcov == "iid") mean(residuals^2) else residuals^2
    shifts <- backsolve(qr.R(second$qr), t(qr.Q(second$qr)), second$rank)
    variances <- colSums(t(shifts^2) * squares) * nrow(d) / second$df.residual
    c(figures, list(careful_coef = coef(second),
                    careful_std_error = replace(coef(second), kept, sqrt(variances))))
  },
  means = function(d, family, link, crossed) {
    d <- standardized(d)  # beside a large number, emmeans takes an empty cell for estimable
    formula <- reformulate(c(names(d)[-1], if (crossed) "x1:x2"), "y")
    fit <- if (family == "gaussian") lm(formula, d) else {
      fit <- glm(formula, family, d, epsilon = 1e-10, maxit = 100)
      update(fit, start = ifelse(is.na(coef(fit)), 0, coef(fit)))
    }
    grid <- emmeans::emmeans(fit, "x1", data = d, type = "response", rg.limit = 1e5)
    means <- summary(grid)
    list(means = means[[attr(means, "estName")]], means_error = means$SE,
         pairs_p_value = summary(pairs(grid))$p.value, objective = deviance(fit))
  },
  mixed = function(d, formula, family = "gaussian", method = "REML") {
    # R's searches need columns of like size, so they get orthogonal ones, and slopes standardised.
    if (is.factor(d$y)) d$y <- as.integer(d$y) - 1
    formula <- as.formula(formula)
    bars <- reformulas::findbars(formula)
    columns <- independent_columns(d[all.vars(reformulas::nobars(formula))])
    back <- solve(qr.R(qr(columns$x, tol = 0)), tol = 0) * sqrt(nrow(d))
    for (bar in bars) {
      d[all.vars(bar[[2]])] <- lapply(d[all.vars(bar[[2]])], function(x) c(scale(x)))
      d[all.vars(bar[[3]])] <- lapply(d[all.vars(bar[[3]])], factor)
    }
    d$q <- columns$x %*% back
    unit <- if (family == "gaussian") sd(d$y) else 1  # lmerTest's df fail on a response in millions
    d$y <- d$y / unit
    back <- back * unit
    formula <- reformulate(c("0", "q", sprintf("(%s)", sapply(bars, deparse))), "y")
    if (family == "gaussian") {
      control <- lme4::lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10), calc.derivs = FALSE)
      fit <- do.call(lmerTest::lmer, list(formula, d, method == "REML", control))
      coef <- lme4::fixef(fit)
      covariance <- as.matrix(vcov(fit))
      df <- apply(back, 1, function(row) lmerTest::contest1D(fit, row)$df)
      rescaling <- nrow(d) * log(unit) - (method == "REML") * sum(log(abs(diag(back))))
      own <- list(df = columns$widen(df), singular = lme4::isSingular(fit) + 0,
                  criterion = 2 * (rescaling - logLik(fit)))
    } else {
      theirs <- switch(family, negative_binomial = glmmTMB::nbinom2(), gamma = Gamma("log"), family)
      fit <- glmmTMB::glmmTMB(formula, d, theirs)
      # Near an infinite theta, glmmTMB's likelihood is mostly rounding.
      if (family == "negative_binomial" && sigma(fit) > 1e6 * mean(d$y))
        fit <- glmmTMB::glmmTMB(formula, d, poisson)
      coef <- glmmTMB::fixef(fit)$cond
      covariance <- vcov(fit)$cond
      own <- list(criterion = 2 * fit$fit$objective)
    }
    c(own, list(coef = columns$widen(back %*% coef), predict = first(fitted(fit)) * unit,
                std_error = columns$widen(sqrt(diag(back %*% covariance %*% t(back))))))
  },
  gam = function(d, formula, family = "gaussian") {
    if (is.factor(d$y)) d$y <- as.integer(d$y) - 1
    theirs <- switch(family, negative_binomial = mgcv::nb(), gamma = Gamma("log"), family)
    # The criterion's constant depends on which collinear columns go, so R loses those that we do.
    curved <- regmatches(formula, gregexpr("(?<=s\\()x\\d+", formula, perl = TRUE))[[1]]
    x <- independent_columns(d)$x
    d$x <- x[, !colnames(x) %in% c("(Intercept)", curved), drop = FALSE]
    formula <- reformulate(c(if (ncol(d$x)) "x", sprintf("s(%s, bs = 'cr')", curved)), "y")
    control <- mgcv::gam.control(epsilon = 1e-9, newton = list(conv.tol = 1e-9))
    fit <- mgcv::gam(formula, theirs, d, method = "REML", control = control)
    # Near an infinite theta, mgcv's likelihood is mostly rounding.
    if (family == "negative_binomial" && fit$family$getTheta(TRUE) > 1e6 * mean(d$y))
      fit <- mgcv::gam(formula, poisson, d, method = "REML", control = control)
    figures_of <- function(fit, x) {
      smooths <- summary(fit)$s.table
      errors <- sqrt(rowSums(x %*% fit$Vp * x))
      list(predict = first(fitted(fit)), edf = smooths[, "edf"], link_error = first(errors),
           smooth_p_value = smooths[, "p-value"], largest_error = max(errors),
           criterion = 2 * fit$gcv.ubre)
    }
    figures <- figures_of(fit, model.matrix(fit))
    # mgcv takes a penalty's small eigenvalues for zero. Rescaled columns make them all one.
    setup <- mgcv::gam(formula, theirs, d, method = "REML", fit = FALSE)
    span <- 1
    for (i in seq_along(setup$S)) {
      own <- with(setup$smooth[[i]], first.para:last.para)
      penalty <- eigen(setup$S[[i]], TRUE)
      penalized <- seq_along(own) <= setup$rank[i]
      span <- max(span, penalty$values[1] / abs(penalty$values[setup$rank[i]]))
      sizes <- sqrt(ifelse(penalized, abs(penalty$values), 1))
      setup$X[, own] <- setup$X[, own] %*% sweep(penalty$vectors, 2, sizes, "/")
      setup$S[[i]] <- setup$smooth[[i]]$S[[1]] <- diag(penalized + 0)
    }
    if (span < 1e9) return(figures)
    careful <- tryCatch(figures_of(mgcv::gam(G = setup, method = "REML", control = control), setup$X),
                        error = function(e) list())
    c(figures, setNames(careful, sprintf("careful_%s", names(careful))))
  }
)

# An answer is kept with the code that gave it, and is worked out again if that has changed.
source_of <- function(f) {
  helpers <- Filter(is.function, mget(unique(all.names(body(f))), globalenv(), ifnotfound = NA))
  c(deparse(f), unlist(lapply(helpers, deparse), use.names = FALSE))
}
sources <- lapply(models, source_of)
solve_task <- function(task) {
  d <- droplevels(na.omit(read.csv(file.path(folder, paste0(task$key, ".csv")),
                                   stringsAsFactors = TRUE, na.strings = "")))
  if (!nrow(d)) return(list(error = "no rows"))  # on which glmnet crashes
  sink(nullfile())  # fixest prints the first stage that it refuses
  on.exit(sink())
  tryCatch({
    figures <- suppressMessages(suppressWarnings(do.call(models[[task$kind]], c(list(d), task$options))))
    lapply(figures, function(x) I(c(unname(x))))
  }, error = function(e) list(error = conditionMessage(e)))
}
# glmnet and fixest can loop without end in compiled code, which only a fork escapes.
solve_in_time <- function(task) {
  seconds <- c(elastic_net = 5, absorbed = 60)[task$kind]  # an exact clogit is slow
  if (is.na(seconds)) return(solve_task(task))
  job <- parallel::mcparallel(solve_task(task))
  answer <- parallel::mccollect(job, wait = FALSE, timeout = seconds)
  if (length(answer)) return(answer[[1]])
  tools::pskill(job$pid, tools::SIGKILL)
  suppressWarnings(parallel::mccollect(job))
  list(error = sprintf("no answer in %d seconds", seconds))
}
answers <- lapply(fromJSON(file.path(folder, "tasks.json"), simplifyVector = FALSE), function(task) {
  file <- file.path(folder, paste0(task$key, ".rds"))
  kept <- if (file.exists(file)) readRDS(file)
  if (!identical(kept$source, sources[[task$kind]])) {
    answer <- toJSON(solve_in_time(task), digits = NA, auto_unbox = TRUE, na = "null")
    saveRDS(kept <- list(source = sources[[task$kind]], answer = answer), file)
  }
  kept$answer
})
writeLines(unlist(answers), file.path(folder, "answers.jsonl"))
