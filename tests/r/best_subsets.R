# Writes best_subsets.json: leaps's best model of each size. Run from the project's root.
suppressMessages({library(jsonlite); library(leaps)})
cases <- list(
  list(data = "hitters", formula = "Salary ~ ."),
  list(data = "hitters", formula = "Salary ~ .", weights = "Years"),
  list(data = "hitters", formula = "Salary ~ .", keep = "Errors")
)
answers <- lapply(cases, function(case) {
  d <- na.omit(read.csv(sprintf("src/betahat/sources/data/%s.csv.gz", case$data)))
  response <- all.vars(as.formula(case$formula))[1]
  x <- data.matrix(d[setdiff(names(d), c(response, case$weights))])  # its factors have two levels
  weights <- if (is.null(case$weights)) rep(1, nrow(d)) else d[[case$weights]]
  s <- summary(regsubsets(x, d[[response]], weights, nvmax = ncol(x), force.in = case$keep))
  terms <- lapply(seq_along(s$rss), function(i) I(names(which(s$which[i, ]))[-1]))
  c(case, list(terms = terms, rss = s$rss, cp = s$cp, bic = s$bic, adj_r_squared = s$adjr2))
})
write_json(answers, "tests/r/best_subsets.json", digits = NA, auto_unbox = TRUE)
