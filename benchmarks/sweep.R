# R's answers for the tasks that sweep.py wrote to the folder given as the argument.
suppressMessages({library(jsonlite); library(MASS); library(nnet); library(e1071)})
folder <- commandArgs(TRUE)[1]
errors <- function(fit) unname(sqrt(diag(vcov(fit))))
neighbours <- function(d, k = 5) {
  columns <- lapply(d[-1], function(x) {
    if (is.factor(x)) outer(x, levels(x), "==") + 0 else if (sd(x) > 0) scale(x)
  })
  distances <- as.matrix(dist(do.call(cbind, columns)))[1:min(nrow(d), 50), ]^2
  t(apply(distances, 1, function(row) row <= sort(row)[k] * (1 + 1e-10))) + 0
}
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
  logit = function(d) {
    fit <- glm(y ~ ., binomial, d, epsilon = 1e-10, maxit = 100)
    start <- ifelse(is.na(coef(fit)), 0, coef(fit))
    fit <- glm(y ~ ., binomial, d, epsilon = 1e-10, maxit = 100, start = start)
    list(coef = unname(coef(fit)), std_error = errors(fit), deviance = deviance(fit))
  },
  multinomial = function(d) {
    # nnet's search needs standardised columns; probabilities do not depend on them.
    d[] <- lapply(d, function(x) if (is.numeric(x) && sd(x) > 0) c(scale(x)) else x)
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
  knn_regression = function(d) list(predict = c(prop.table(neighbours(d), 1) %*% d$y))
)
tasks <- fromJSON(file.path(folder, "tasks.json"), simplifyVector = FALSE)
answers <- lapply(tasks, function(task) {
  d <- droplevels(na.omit(read.csv(file.path(folder, task$file), stringsAsFactors = TRUE,
                                   na.strings = "")))
  tryCatch(suppressWarnings(lapply(models[[task$model]](d), function(x) I(c(unname(x))))),
           error = function(e) list(error = conditionMessage(e)))
})
writeLines(toJSON(answers, digits = NA, auto_unbox = TRUE, na = "null"),
           file.path(folder, "answers.json"))
