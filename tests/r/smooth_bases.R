# Writes smooth_bases.json: mgcv's centred bases and penalties. Run from the project's root.
suppressMessages({library(jsonlite); library(mgcv)})
set.seed(1)
d <- data.frame(x = round(rlnorm(40), 1), hour = sample(0:23, 40, TRUE), g = gl(2, 1, 40, c("a", "b")))
new <- data.frame(x = c(-3, 0.77, 1.5, 40), hour = c(-5, 0.5, 23.5, 61), g = gl(2, 2, 4, c("a", "b")))

basis <- function(term, spec, knots = NULL) {
  smooths <- smoothCon(spec, d, knots = knots, absorb.cons = TRUE)
  list(term = term, columns = do.call(cbind, lapply(smooths, function(own) own$X)),
       new = do.call(cbind, lapply(smooths, PredictMat, new)),
       penalty = smooths[[1]]$S[[1]], rank = smooths[[1]]$rank)
}

cases <- list(
  basis("s(x)", s(x, bs = "cr")),
  basis("s(x, k=3)", s(x, bs = "cr", k = 3)),
  basis("s(x, k=5, by=g)", s(x, bs = "cr", k = 5, by = g)),
  basis("s(hour, k=4, cyclic=TRUE)", s(hour, bs = "cc", k = 4)),
  basis("s(hour, k=7, cyclic=TRUE, Boundary.knots=c(0, 24))", s(hour, bs = "cc", k = 7), list(hour = c(0, 24)))
)
write_json(list(data = as.list(d), new = as.list(new), cases = cases), "tests/r/smooth_bases.json", digits = 13, auto_unbox = TRUE)
