# Writes selection.json. Run from the project's root.
library(jsonlite)
d <- read.csv("tests/data/mixed.csv")
repeated <- d[rep(seq_len(nrow(d)), d$k), ]

search <- function(model, formula, direction, criterion, options, from_nothing = FALSE) {
  rows <<- if (is.null(options$counts)) d else repeated
  rows$weight <<- if (is.null(options$weights)) 1 else rows$w
  upper <- as.formula(
    if (is.null(options$trials)) formula else sub("^s", "cbind(s, m - s)", formula), globalenv()
  )
  lower <- if (is.null(options$keep)) "1" else options$keep
  if (grepl("~ 0", formula)) lower <- "0"
  if (grepl("offset", formula)) lower <- paste(lower, "+ offset(u)")
  first <<- if (direction == "forward" || from_nothing) update(upper, paste(". ~", lower)) else upper
  fit <- if (model == "ols") lm(first, rows, weights = weight) else
    glm(first, binomial, rows, epsilon = 1e-12)
  chosen <- step(fit, list(lower = as.formula(paste("~", lower)), upper = upper), trace = 0,
                 direction = direction, k = if (criterion == "aic") 2 else log(nrow(rows)))
  if (from_nothing) options$start <- "1"
  list(model = model, formula = formula,
       options = c(options, direction = direction, criterion = criterion),
       steps = I(as.character(chosen$anova$Step[-1])), deviances = I(chosen$anova$`Resid. Dev`),
       terms = I(attr(terms(chosen), "term.labels")),
       value = if (criterion == "aic") AIC(chosen) else BIC(chosen))
}
every_way <- function(model, formula, ...) {
  unlist(lapply(c("aic", "bic"), function(criterion) c(
    lapply(c("forward", "backward", "both"),
           function(direction) search(model, formula, direction, criterion, list(...))),
    list(search(model, formula, "both", criterion, list(...), TRUE))
  )), recursive = FALSE)
}
answers <- c(
  every_way("ols", "y ~ x + z + u + g + h + w + m + firm"),
  every_way("ols", "y ~ (x + z + u + g + region)^2"),
  every_way("ols", "y ~ x * g * region + poly(z, 3) + h"),
  every_way("ols", "y ~ (x + z + g)^2 + u + m", weights = "w"),
  every_way("ols", "y ~ (x + z + g)^2 + h + offset(u)", counts = "k"),
  every_way("ols", "y ~ x + z + u + g + h + m", keep = "u + h"),
  every_way("ols", "y ~ 0 + x + z + u + m + w"),
  every_way("ols", "y ~ g / (x + u) + z"),
  every_way("logit", "b ~ x + z + u + g + h + w + m"),
  every_way("logit", "b ~ (x + z + g + region)^2"),
  every_way("logit", "s ~ (x + z + g)^2 + w + offset(u)", trials = "m"),
  every_way("logit", "b ~ x * g + z + u + h", counts = "k")
)
writeLines(toJSON(answers, digits = 11, auto_unbox = TRUE), "tests/r/selection.json")
