# Reference answers for betahat.metrics. Run from the repository's root: Rscript tests/r/metrics.R
suppressMessages(library(pROC))
set.seed(1)

judge <- function(n, rate, digits) {
  y <- rbinom(n, 1, rate)
  shared <- rnorm(n)
  first <- round(shared + 1.2 * y, digits)
  second <- round(0.7 * shared + 0.7 * rnorm(n) + 0.8 * y, digits)
  curves <- lapply(list(first, second), function(s) roc(y, s, levels = 0:1, direction = "<"))
  paired <- roc.test(curves[[1]], curves[[2]], method = "delong", paired = TRUE)
  list(
    y = y, first = first, second = second,
    auc = as.numeric(auc(curves[[1]])),
    variance = var(curves[[1]]),
    interval_90 = as.numeric(ci.auc(curves[[1]], conf.level = 0.9))[c(1, 3)],
    thresholds = Filter(is.finite, rev(curves[[1]]$thresholds)),
    sensitivity = rev(curves[[1]]$sensitivities),
    specificity = rev(curves[[1]]$specificities),
    youden = max(coords(curves[[1]], "best")$threshold),
    z = unname(paired$statistic), p_value = paired$p.value,
    difference_interval = as.numeric(paired$conf.int)
  )
}

answers <- list(
  smooth = judge(80, 0.5, 4), tied = judge(150, 0.7, 0), rare = judge(200, 0.05, 1),
  wilson_3_of_20 = as.numeric(prop.test(3, 20, correct = FALSE)$conf.int)
)
jsonlite::write_json(answers, "tests/r/metrics.json", digits = NA, auto_unbox = TRUE)
