# Booleans, logarithms and rounding in formulas. Run from this folder: Rscript values.R
library(jsonlite)
data <- data.frame(
  b = c(TRUE, FALSE, TRUE, FALSE, TRUE, TRUE), d = c(TRUE, TRUE, FALSE, FALSE, TRUE, FALSE),
  k = c(0, 1, 2, 1, 0, 3), p = c(10, 1000, 1e6, 1e15, 0.001, 1e9),
  two = c(8, 2^29, 2^31, 2^39, 0.125, 2^47), u = c(0.1, 0.3, 0.5, 0.7, 0.2, 0.6),
  v = c(0.2, 0, 0, 0.1, 0.6, 0.2), s = c(-7, 7, -1, 1, 5.5, -0.3)
)
expressions <- c(
  "b + d", "b - d", "-b", "b * d", "b / (d + 1)", "b^d", "2^b", "b %% 2", "b %/% 1", "abs(b - d)",
  "b > d", "b == 1", "b == k", "b != d", "k == TRUE", "!k", "k & b", "k | d", "!b == d",
  "b %in% c(1)", "b %in% c(0, 2)", "b %in% c(TRUE)", "k %in% c(TRUE)", "k %in% c(FALSE, 2)",
  "(k > 1) %in% 1", "b %in% 0:1", "ifelse(k, b, 5)", "ifelse(b, d, k) + 1", "ifelse(b, TRUE, FALSE)",
  "ifelse(b, d, FALSE) == 1", "ifelse(b, d, 'no') == 'TRUE'", "as.character(b) == 'TRUE'",
  "as.character(b) %in% c('FALSE')", "as.numeric(b)", "as.integer(b)", "as.numeric(factor(b))",
  "factor(b) == TRUE", "factor(k) == 1", "factor(k) %in% c(1, 3)", "pmin(b, d)", "pmax(b, k)",
  "b - mean(b)", "b * max(b)", "round(b)", "sign(b)", "sqrt(b)", "log1p(b)", "TRUE + b",
  "floor(log(p, 10))", "ceiling(log(p, base = 10))", "floor(log10(p))", "log(p, 10) == 3",
  "floor(log(two, 2))", "ceiling(log(two, 2))", "ceiling(log2(two))", "log(p, 3)", "log(p, k + 2)",
  "floor(log(1000, p * 0 + 10))", "as.numeric(factor(u + v))", "as.character(u + v) == '0.3'",
  "as.numeric(factor(interaction(u + v, b)))", "as.numeric(factor(u + v, levels = c(0.8, 0.5, 0.3)))",
  "(u + v) %in% c(0.3)", "u + v == 0.3", "s %% 3", "s %% -3", "s %/% 2", "s %/% 0.1", "u %/% 0.1",
  "as.integer(s)", "round(s + 0.5)", "0^k", "s^k"
)
values <- lapply(expressions, function(text) as.numeric(eval(parse(text = text), data)))
write_json(list(data = data, values = setNames(values, expressions)), "values.json",
           dataframe = "columns", digits = I(17))
