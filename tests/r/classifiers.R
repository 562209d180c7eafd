# Writes classifiers.json from tests/data/mixed.csv. Run from the project's root.
suppressMessages({library(jsonlite); library(MASS); library(e1071)})
d <- read.csv("tests/data/mixed.csv", stringsAsFactors = TRUE)
d$b <- factor(d$b)
repeated <- d[rep(seq_len(nrow(d)), d$k), ]
new <- d[1:12, ]

record <- function(model, formula, ...) {
  options <- list(...)
  arguments <- list(as.formula(formula), data = if (is.null(options$counts)) d else repeated)
  arguments$prior <- unname(unlist(options$priors))
  if (model == "naive_bayes") {
    fit <- do.call(naiveBayes, c(arguments, laplace = 1))
    found <- list(proba = predict(fit, new, type = "raw"))
  } else {
    fit <- do.call(model, arguments)
    predicted <- predict(fit, new)
    found <- list(proba = predicted$posterior, priors = fit$prior, means = fit$means)
    if (model == "lda") {
      shares <- I(fit$svd^2 / sum(fit$svd^2))
      found <- c(found, list(scaling = fit$scaling, shares = shares, projected = predicted$x))
    } else {
      found$log_determinants <- fit$ldet
    }
  }
  c(list(model = model, formula = formula, options = options), lapply(found, unname))
}
skewed <- list(low = 0.7, mid = 0.1, top = 0.2)
answers <- list(
  record("lda", "b ~ x + z + g"), record("lda", "three ~ x * g + h + log(z + 1)"),
  record("lda", "eight ~ x + z + u"), record("lda", "three ~ x + z + u", priors = skewed),
  record("lda", "three ~ x + h", counts = "k"), record("lda", "firm ~ x + y + h"),
  record("qda", "b ~ x + z + h"), record("qda", "three ~ x * u + g", priors = skewed),
  record("qda", "eight ~ x + z", counts = "k"),
  record("naive_bayes", "b ~ x + z + g + h"), record("naive_bayes", "eight ~ h + u + region"),
  record("naive_bayes", "three ~ g + h"), record("naive_bayes", "three ~ x + g", counts = "k")
)
writeLines(toJSON(answers, digits = NA, auto_unbox = TRUE), "tests/r/classifiers.json")
