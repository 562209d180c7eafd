# Writes iv.json: fixest's two-stage least squares, and the regressions that test it.
# Run from the project's root.
suppressMessages({library(jsonlite); library(fixest); library(survey)})
plain <- function(x) I(unname(as.vector(x)))
table_of <- function(name) {
  read.csv(sprintf(if (name == "schooling") "examples/data/%s.csv" else "tests/data/standard/%s.csv", name))
}

case <- function(table, formula, ..., vcov_r = "iid") {
  options <- list(...)
  d <- table_of(table)
  weights <- if (!is.null(options$weights)) list(weights = d[[options$weights]])
  fit <- do.call(feols, c(list(as.formula(formula), d, vcov = vcov_r, fixef.tol = 1e-11, notes = FALSE), weights))
  tests <- fitstat(fit, ~ ivwald + wh + sargan)
  first <- tests[startsWith(names(tests), "ivwald1")]
  list(table = table, formula = formula, options = if (length(options)) options else setNames(list(), character()),
       term = plain(sub("^fit_", "", names(coef(fit)))), estimate = plain(coef(fit)), std_error = plain(se(fit)),
       p_value = plain(pvalue(fit)), resid = plain(head(resid(fit), 20)),
       first_stage = plain(sapply(first, `[[`, "stat")), wu_hausman = tests$wh$stat,
       sargan = if (is.list(tests$sargan)) tests$sargan$stat else NA)
}

card <- "log(wage) ~ exper + I(exper^2) + black + smsa + south"
crime <- "log(crmrte) ~ log(prbconv) + log(density) | county + year | log(prbarr) + log(polpc) ~ log(taxpc) + log(mix)"
mroz <- "log(wage) ~ exper + I(exper^2) | educ ~ motheduc + fatheduc + huseduc"
cases <- list(
  case("mroz", mroz),
  case("mroz", mroz, vcov = "HC1", vcov_r = "hetero"),
  case("mroz", "wage ~ 0 + exper | educ ~ motheduc + fatheduc"),
  case("mroz", "wage ~ 1 | educ + exper ~ motheduc + fatheduc + huseduc"),
  case("schooling", paste(card, "| educ ~ nearc4")),
  case("schooling", paste(card, "| educ ~ nearc4 + nearc2"), weights = "weight"),
  case("schooling", paste(card, "| region | educ ~ nearc4"), vcov = "HC1", vcov_r = "hetero"),
  case("schooling", paste(card, "| educ ~ factor(region)")),
  case("schooling", "log(wage) ~ 1 | educ ~ nearc4", cluster = c("region", "age"), vcov_r = ~ region + age),
  case("crime", crime),
  case("crime", crime, cluster = "county", vcov_r = ~county),
  case("crime", crime, cluster = "county", weights = "density", vcov_r = ~county),
  case("phillips", "inflation ~ inf_1 | unem ~ unem_1", vcov = "HAC", lags = 3,
       vcov_r = NW(3) ~ year + ssc(K.adj = FALSE, G.adj = FALSE))
)

# Experience is age less schooling less six, so the first stages' residuals are collinear.
d <- table_of("schooling")
x <- with(d, cbind(1, black, educ, exper))
projected <- qr.fitted(qr(with(d, cbind(1, black, nearc4, age))), x)
estimate <- qr.coef(qr(projected), log(d$wage))
variance <- sum((log(d$wage) - x %*% estimate)^2) / (nrow(d) - 4)
collinear <- list(estimate = plain(estimate), std_error = plain(sqrt(variance * diag(solve(crossprod(projected))))))

s <- read.csv("tests/data/standard/apistrat.csv")
design <- svydesign(~1, strata = ~stype, weights = ~pw, data = s)
first <- svyglm(meals ~ enroll + ell, design)
design <- update(design, projected = fitted(first))
estimate <- coef(svyglm(api00 ~ enroll + projected, design))
projected <- cbind(1, s$enroll, fitted(first))
scores <- projected * drop(s$api00 - cbind(1, s$enroll, s$meals) %*% estimate)
errors <- SE(svytotal(scores %*% solve(crossprod(projected, projected * s$pw)), design))
surveyed <- list(estimate = plain(estimate), std_error = plain(errors), first_stage = unname(coef(first)[3] / SE(first)[3])^2)

write_json(list(cases = cases, collinear = collinear, survey = surveyed), "tests/r/iv.json",
           auto_unbox = TRUE, digits = 12, na = "null")
