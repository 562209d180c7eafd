# Writes penalized.json. Run from the project's root. tests/models/test_penalized_against_r.py makes
# the same tables from the same generator.
suppressMessages({library(jsonlite); library(glmnet)})
glmnet.control(fdev = 0, devmax = 1, thresh = 1e-24, maxit = 1e9, epsnr = 1e-15, mxitnr = 1000)

normals <- function(seed, rows, columns) {  # Lehmer's generator, filling column by column
  draws <- numeric(rows * columns)
  for (i in seq_along(draws)) draws[i] <- seed <- (16807 * seed) %% 2147483647
  matrix(qnorm(draws / 2147483647), rows)
}
made <- function(x, seed) {
  noise <- normals(seed, nrow(x), 2)
  signal <- drop(scale(x[, c(3, 40, 90)]) %*% c(1, -1, 0.5))
  list(x = x, y = signal + noise[, 1] / 2, high = signal + noise[, 1] > 0,
       level = findInterval(signal + noise[, 1], c(-0.5, 0.5)), events = floor(exp(1 + (signal + noise[, 1]) / 3)),
       w = exp(noise[, 2] / 2))
}
wide <- made(normals(1234567, 60, 150) * rep(1:150, each = 60) + 100, 7654321)
peaks <- outer(seq(0, 1, length.out = 12), seq(0, 1, length.out = 120), function(a, b) exp(-((a - b) / 0.15)^2))
spectra <- made(normals(2345678, 50, 12) %*% peaks + normals(3456789, 50, 120) / 50, 8765432)
h <- read.csv("tests/data/hitters.csv")
hitters <- list(x = model.matrix(Salary ~ ., h)[, -1], y = h$Salary, high = h$Salary > 500,
                level = findInterval(h$Salary, c(250, 700)), events = round(h$Salary / 100), w = h$Years)
tables <- list(hitters = hitters, wide = wide, spectra = spectra)

record <- function(table, response, family, mix, weighted = FALSE, offset = FALSE, standardize = TRUE,
                   intercept = TRUE, free = 0, ratio = 0.02) {
  d <- tables[[table]]
  factors <- rep(c(0, 1), c(free, ncol(d$x) - free))
  in_r <- switch(family, gamma = Gamma("log"), probit = binomial("probit"), family)
  common <- list(x = d$x, y = if (response == "high") d$high + 0 else d[[response]], family = in_r,
                 alpha = mix, weights = if (weighted) d$w, offset = if (offset) log(d$w),
                 standardize = standardize, intercept = intercept, penalty.factor = factors)
  largest <- do.call(glmnet, c(common, nlambda = 5, lambda.min.ratio = 0.5))$lambda[1]
  lambda <- largest * exp(seq(log(0.9), log(if (mix) ratio else ratio / 100), length.out = 6))
  cv <- do.call(cv.glmnet, c(common, list(lambda = lambda, foldid = (seq_along(d$y) - 1) %% 5 + 1)))
  coefs <- coef(cv$glmnet.fit)
  coefs <- as.matrix(if (is.list(coefs)) do.call(rbind, coefs) else coefs)
  used <- which(rowSums(coefs != 0) > 0)
  # glmnet rescales penalty factors to a mean of one.
  list(table = table, response = response, family = family, mix = mix, weighted = weighted,
       offset = offset, standardize = standardize, intercept = intercept, free = free,
       largest = largest / mean(factors), penalties = lambda / mean(factors), used = I(unname(used) - 1),
       coef = unname(t(coefs[used, c(2, 6), drop = FALSE])), error = unname(cv$cvm), std_error = unname(cv$cvsd),
       min = cv$index[1] - 1, "1se" = cv$index[2] - 1)
}

cases <- list()
add <- function(...) cases[[length(cases) + 1]] <<- record(...)
for (table in names(tables)) for (mix in c(1, 0.5, 0)) {
  add(table, "y", "gaussian", mix, ratio = if (table == "hitters") 0.001 else 0.02)
  add(table, "high", "binomial", mix)
}
for (table in c("hitters", "wide")) {
  add(table, "y", "gaussian", 0.3, weighted = TRUE, offset = TRUE)
  add(table, "y", "gaussian", 0.5, standardize = FALSE)
  add(table, "y", "gaussian", 0, free = 2)
  add(table, "high", "binomial", 1, weighted = TRUE, free = 2)
  add(table, "events", "poisson", 0.8, offset = TRUE)
  add(table, "level", "multinomial", 1, ratio = 0.1)
  add(table, "level", "multinomial", 0, weighted = TRUE)
}
add("hitters", "y", "gaussian", 0.5, intercept = FALSE)
add("hitters", "y", "gamma", 0.5)
add("hitters", "high", "probit", 1, ratio = 0.1)
write_json(cases, "tests/r/penalized.json", digits = I(11), auto_unbox = TRUE)
