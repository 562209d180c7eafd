# Writes nested.json: emmeans of nested factors, on simulated rows. Run from the project's root.
suppressMessages({library(jsonlite); library(emmeans)})
emm_options(msg.interaction = FALSE, msg.nesting = FALSE)
set.seed(1)
# Sites have 2, 3 and 1 plots, and plots have 1 to 3 beds. `number` counts plots within each site.
beds <- data.frame(site = rep(c("A", "B", "C"), c(4, 6, 2)), bed = sprintf("b%02d", 1:12),
                   plot = paste0("p", c(1, 1, 1, 2, 3, 3, 4, 5, 5, 5, 6, 6)),
                   number = paste0("n", c(1, 1, 1, 2, 1, 1, 2, 3, 3, 3, 1, 1)))
rows <- beds[sample(12, 240, TRUE, runif(12, 1, 3)), ]
rows <- transform(rows, dose = sample(c("high", "low"), 240, TRUE), x = round(rnorm(240), 2),
                  watered = as.numeric(site == "B"))
rows$y <- round(rnorm(12)[factor(rows$bed)] + rows$x + rnorm(240), 2)
rows$n <- rpois(240, exp(1 + rows$y / 4))

record <- function(text, factors, by = NULL, at = list(), model = "ols") {
  fit <- switch(model, ols = lm(as.formula(text), rows),
                poisson = glm(as.formula(text), poisson, rows))
  if (model != "ols") {  # glm's errors are from the weights of its last step but one
    fit <- glm(as.formula(text), poisson, cbind(rows, mu = fitted(fit)), mustart = mu)
  }
  grid <- emmeans(fit, factors, by = by, at = at, type = "response")
  s <- summary(grid)
  if (identical(by, "plot")) s <- s[order(s$plot), ]  # emmeans lists a nested by factor fastest
  p <- summary(pairs(grid), adjust = "holm")
  p <- p[!is.na(p$SE), ]
  list(formula = text, model = model, factors = I(factors), by = I(as.character(by)),
       at = if (length(at)) at, keys = lapply(s[seq_len(match("SE", names(s)) - 2)], as.character),
       estimate = s[[attr(s, "estName")]], std_error = s$SE,
       pairs = list(std_error = I(p$SE), p_value = I(p$p.value)))
}
cases <- list(
  record("y ~ site / plot", "site"),
  record("y ~ site + plot + x", "site"),
  record("y ~ plot + site", "site"),
  record("y ~ site / number", "site"),
  record("y ~ site / number", "number"),
  record("y ~ site + plot", "plot"),
  record("y ~ site + plot", "plot", by = "site"),
  record("y ~ site + plot + bed + x", "site"),
  record("y ~ site + plot + bed", "plot"),
  record("y ~ site + plot + dose", "dose"),
  record("y ~ (site + plot) * dose", "dose", by = "site"),
  record("y ~ site + plot + dose", "dose", by = "plot"),
  record("y ~ site + plot + dose", "dose", at = list(site = c("A", "B"))),
  record("y ~ watered + plot", "watered"),
  record("n ~ site / plot + x", "site", model = "poisson"))
write_json(list(rows = as.list(rows), cases = cases), "tests/r/nested.json", digits = 11,
           auto_unbox = TRUE, null = "null", na = "null")
