# Model matrices, transforms and the coding of terms. Run from this folder: Rscript model_matrix.R
library(splines)
library(jsonlite)
set.seed(1)

n <- 24
shuffled <- function(values) sample(rep_len(values, n))
data <- data.frame(
  y = round(rnorm(n), 2), x = round(runif(n, 1, 9), 2), z = round(rnorm(n), 2),
  k = shuffled(c(2L, 10L, 1L)), g = shuffled(c("a", "b", "c")), h = shuffled(c("u", "v")),
  flag = shuffled(c(TRUE, FALSE))
)
fresh <- data.frame(x = c(-3, 0.5, 2, 5.5, 8, 12), z = c(-9, -1, 0, 0.3, 1, 7))

transforms <- c(
  "poly(x)", "poly(x, 2)", "poly(z, 5)", "poly(x, degree = 3)", "poly(x, 3, raw = TRUE)",
  "ns(x)", "ns(x, 2)", "ns(x, df = 3)", "ns(z, df = 7)", "ns(x, knots = 5)",
  "ns(z, knots = c(0.5, -0.5))", "ns(x, df = 4, intercept = TRUE)",
  "ns(x, df = 3, Boundary.knots = c(2, 8))", "ns(x, knots = c(3, 6), Boundary.knots = c(0, 10))",
  "bs(x)", "bs(x, 4)", "bs(z, df = 7)", "bs(x, degree = 1, df = 3)", "bs(x, degree = 2)",
  "bs(x, knots = c(3, 6))", "bs(x, knots = c(4, 4))", "bs(x, df = 5, intercept = TRUE)",
  "bs(x, df = 5, Boundary.knots = c(2, 8))", "scale(x)", "scale(x, center = FALSE)",
  "scale(x, scale = FALSE)", "scale(x, center = 3)", "scale(x, center = -1, scale = 2)"
)
formulas <- paste("y ~", c(
  "1", "x", "x + z", "z + x + z", "g", "flag", "x + g + h", "x:z", "x * z", "x:g", "g:x", "g:h",
  "h:g + g", "x + x:g", "g + x:g", "x * g", "g * h", "g * h * x", "g:h:x", "g:h + x",
  "x:g + x:h", "g:h + g:flag", "x:z + x:g", "g + h + g:h:flag", "g/x", "g/h", "g/h/x",
  "(g + h)/x", "g/(x + z)", "x %in% g", "g + h %in% g", "0 + x", "0 + g", "g - 1", "-1 + g + h",
  "0 + x + h + g", "0 + g * h", "0 + g:h", "0 + x:g", "0 + x + x:g", "0 + x + x:g + x:h",
  "0 + x:g + z + z:h", "0 + flag", "0 + flag + g", "0 + x + 1", "x - 0", "flag * g", "x:flag",
  "(x + z + g)^2", "(x + g + h)^3 - x:g", "g * h - g", "g * h - h - 1", "g^2", ".", ". - x - g",
  ". + x:g", "h:.", "(. - k - flag)^2", "x + y", "x + offset(z)", "factor(k)", "factor(k) * x",
  "as.factor(k):h", "log(x) + sqrt(x) + exp(z) + abs(z)", "log2(x) + log10(x) + log1p(x)",
  "log(x, 3) + log(x + 1, base = 2)", "x + I(x^2) + I(x^-1.5)", "I(-z^2 + 2^-x/3 * k - 1)",
  "I(x - (z - k)) + I(x/(z * k))", "I(x > 5)", "I(x > 3 & !flag | z < -1) * z",
  'I(g == "b") + I(g != "c"):x', "I((x > 5) * (x - 5)) + I(flag + k)", "I(x - mean(x))",
  "scale(x) * g", "I(scale(z)^2)", "poly(x, 3)", "poly(x, 2) * g", "g:poly(x, 2)",
  "poly(x, 2):poly(z, 2)", "poly(log(x), 2, raw = TRUE)", "poly(scale(x), 2)", "ns(x, df = 3)",
  "ns(x, df = 2) * h", "0 + g/ns(z, 2)", "bs(x, df = 5)", "h:bs(x) + flag", "ns(x - mean(x), 3)"
))

columns <- function(matrix) t(matrix(as.numeric(matrix), nrow = NROW(matrix)))
quietly <- function(answer) function(text) suppressWarnings(answer(as.formula(text), text))

# The names of columns as betahat writes them: g[b] for gb, poly(x, 2)[1] for poly(x, 2)1.
bracketed <- function(names, variables) {
  variables <- variables[order(-nchar(variables))]
  vapply(strsplit(names, ":", fixed = TRUE), function(parts) {
    paste(collapse = ":", vapply(parts, function(part) {
      if (part == "(Intercept)") return("Intercept")
      variable <- variables[startsWith(part, variables)][1]
      rest <- substring(part, nchar(variable) + 1)
      rest <- switch(rest, "TRUE" = "True", "FALSE" = "False", rest)
      if (rest == "") variable else paste0(variable, "[", rest, "]")
    }, ""))
  }, "")
}

design <- quietly(function(formula, text) {
  matrix <- model.matrix(formula, data)
  variables <- names(model.frame(formula, data))
  list(names = I(bracketed(colnames(matrix), variables)), columns = columns(matrix))
})

replayed <- function(text) {
  frame <- model.frame(as.formula(paste("~", text)), data)
  again <- suppressWarnings(model.frame(terms(frame), fresh))
  list(fitted = columns(frame[[1]]), fresh = columns(again[[1]]))
}

# Random formulas. The factors have 3, 4 and 6 levels, so a term's width shows how each is coded.
random_side <- function(depth) {
  if (depth == 0) return(sample(c("a", "b", "c", "u", "v"), 1))
  operator <- sample(c("+", "-", "*", ":", "/", "%in%", "^"), 1, prob = c(8, 1, 2, 5, 1, 1, 1))
  operand <- function() {
    inner <- random_side(sample(depth, 1) - 1)
    if (nchar(inner) > 1) paste0("(", inner, ")") else inner
  }
  if (operator == "^") return(paste0(operand(), "^", sample(2:3, 1)))
  paste(operand(), operator, operand())
}
grid <- expand.grid(a = factor(1:3), b = factor(1:4), c = factor(1:6), u = 1, v = 2, y = 3)
random <- unique(replicate(300, paste0(
  "y ~ ", sample(c("", "0 + "), 1), random_side(3), " + ", random_side(3)
)))
coded <- quietly(function(formula, text) {
  labels <- attr(terms(formula), "term.labels")
  widths <- tabulate(attr(model.matrix(formula, grid), "assign"), length(labels))
  list(terms = I(labels), widths = I(widths))
})

# Functions on rows with gaps. As in lm(), incomplete rows and unused levels are dropped. What
# learns is given only in formulas where no row is dropped first, since R learns from all rows.
set.seed(2)
blanked <- function(values) replace(values, sample(n, 4), NA)
untidy <- cbind(
  data, a = blanked(round(runif(n, 0, 10), 1)), b = blanked(round(rnorm(n), 2)),
  m = blanked(shuffled(c("p", "q", "r"))), w = shuffled(c(0.15, 0.25, 0.35, 2.5, -1.45, 2.675, 15)),
  code = shuffled(c("1", "20", "3.5", "none")),
  day = format(as.POSIXct("1968-12-29", tz = "UTC") + 3600 * sample(30000, n), "%Y-%m-%dT%H:%M")
)
part <- function(code) function(day) {
  as.numeric(format(as.POSIXct(day, "UTC", format = "%Y-%m-%dT%H:%M"), code))
}
year <- part("%Y"); month <- part("%m"); weekday <- part("%u"); hour <- part("%H")
functions <- paste("y ~", c(
  "ifelse(x > 5, x, z)", "ifelse(z > 0, log(z), 0)", 'ifelse(x > 5, "high", "low")',
  'ifelse(a > 5, "high", ifelse(a > 2, "mid", m))', "ifelse(flag, a, b)", "ifelse(x > 7, NA, x)",
  "ifelse(flag, x > 3, b > 0)", "ifelse(is.na(a), 0, a) + is.na(a)", "is.na(m) + is.na(a + b)",
  "ifelse(is.na(a), median(a, na.rm = TRUE), a)", 'ifelse(is.na(m), "none", m)',
  "poly(ifelse(is.na(a), mean(a, na.rm = TRUE), a), 2)", "I(a > 5 | b > 0)", "I(a > 5 & b > 0)",
  'I(!(m == "p" & a < 5))', "cut(x, 3)", "cut(a, 4) + x", "cut(x * 1e4, 3, right = FALSE)",
  "cut(x, c(2, 4, 8))", "cut(k, c(1, 2, 10))", "cut(k, c(1, 2, 10), right = FALSE) + 0",
  "cut(k, c(1, 2, 10), include.lowest = TRUE)", "cut(z, c(-Inf, 0, Inf)) * h",
  "cut(k, c(1, 2, 10), right = FALSE, include.lowest = TRUE)", "cut(x, seq(0, 10, by = 2.5))",
  'cut(a, breaks = c(0, 3, 6, 10), labels = c("low", "mid", "high"))', "cut(x, 4, labels = FALSE)",
  "cut(x, quantile(x))", "cut(x, quantile(x, seq(0, 1, 0.2)), include.lowest = TRUE)",
  "cut(x, c(-Inf, median(x), Inf))", "cut(1 + x/1e4, 3)", "I(x > median(x))",
  "I((x - min(x))/(max(x) - min(x))) + I(z/sd(z)) + I(x/var(x))", "pmin(x, quantile(x, 0.9))",
  "pmax(x, z, 3) + pmin(a, b)", "pmax(a, b, na.rm = TRUE)", "floor(z) + ceiling(z) + trunc(z)",
  "round(w) + round(w, 1) + round(w, 2) + round(w, -1) + sign(z)", 'I(g %in% c("a", "c"))',
  'I(m %in% c("p", "q")) + I(k %in% 1:2) + I(!k %in% c(10))', "I(z%%2) + I(z%/%0.5) + I(k%%-3)",
  "I(2 * k%%3%/%2)", "as.numeric(flag) + as.integer(z * 3)", "as.numeric(code)",
  "as.numeric(as.character(factor(k)))", 'relevel(factor(g), ref = "c") * x',
  "relevel(factor(k), 2)", 'relevel(cut(x, c(0, 3, 6, 10)), "(3,6]")',
  'factor(g, levels = c("c", "a", "b"))', 'factor(g, c("c", "a", "unused")) + x',
  'factor(k, levels = c(10, 1, 2), labels = c("many", "few", "few"))', "interaction(g, h)",
  'interaction(k, m, sep = "_")', 'interaction(relevel(factor(h), "v"), cut(x, 2), g)',
  "C(factor(g), sum)", "C(factor(g), contr.sum) * x", "C(factor(g), sum) * C(factor(h), sum)",
  "C(factor(g), sum) * factor(k)", "0 + C(factor(g), sum) + C(factor(k), sum)",
  "h/C(factor(g), sum)", "C(factor(h), sum)", "sin(2 * pi * x/12) + cos(2 * pi * x/12)",
  "asinh(z) + tan(z) + tanh(z) + expm1(z) + atan(z)", "(x > 5) + z", '(g == "a"):z + (a < 2 | b > 0)',
  "year(day) + month(day) + weekday(day) + hour(day)", "factor(weekday(day))"
))
with_gaps <- quietly(function(formula, text) {
  frame <- model.frame(formula, untidy, drop.unused.levels = TRUE)
  matrix <- model.matrix(formula, frame)
  first <- if (is.logical(frame[[2]])) NULL else frame[[2]]
  list(
    rows = I(as.integer(rownames(matrix)) - 1), columns = columns(matrix),
    levels = I(if (is.factor(first) || is.character(first)) levels(as.factor(first)) else list())
  )
})

each <- function(texts, answer) sapply(texts, answer, simplify = FALSE)
answers <- list(
  data = as.list(data), fresh = as.list(fresh), matrices = each(formulas, design),
  transforms = each(transforms, replayed), random = each(random, coded),
  untidy = as.list(untidy), functions = each(functions, with_gaps)
)
writeLines(toJSON(answers, digits = I(15), auto_unbox = TRUE, na = "null"), "model_matrix.json")
