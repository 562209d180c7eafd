# Writes surveys.json, and the surveys' tables. Run from the project's root.
suppressMessages({library(jsonlite); library(survey)})
data(api); data(nhanes)
keep <- function(name, d, columns = names(d), folder = "tests/data/standard") {
  d <- setNames(d[columns], tolower(gsub(".", "_", columns, fixed = TRUE)))
  path <- sprintf("%s/%s.csv", folder, name)
  write.csv(d, path, row.names = FALSE, quote = FALSE, na = "")
  read.csv(path, stringsAsFactors = TRUE)
}
schools <- c("api00", "ell", "meals", "enroll", "stype", "awards", "dnum", "pw")
nhanes <- with(nhanes, data.frame(
  high_cholesterol = HI_CHOL, age = c("0-19", "20-39", "40-59", "60+")[agecat],
  sex = c("male", "female")[RIAGENDR], race = c("hispanic", "white", "black", "other")[race],
  weight = round(WTMEC2YR), stratum = SDMVSTRA, psu = SDMVPSU))
tables <- list(apistrat = keep("apistrat", apistrat, schools),
               nhanes = keep("nhanes", nhanes, folder = "examples/data"),
               apiclus1 = keep("apiclus1", apiclus1, schools))

plain <- function(x) I(unname(as.vector(x)))
named <- function(column) if (!is.null(column)) reformulate(column)
design_of <- function(table, weights, strata, cluster) {
  svydesign(if (is.null(cluster)) ~1 else named(cluster), strata = named(strata), nest = TRUE,
            weights = if (is.null(weights)) rep(1, nrow(tables[[table]])) else named(weights),
            data = tables[[table]])
}
families <- list(gaussian = gaussian(), binomial = quasibinomial(), poisson = quasipoisson(),
                 gamma = Gamma("log"))
fitted <- function(formula, design, family) {
  svyglm(as.formula(formula), design, family = families[[family]],
         control = glm.control(epsilon = 1e-14, maxit = 100))
}
case <- function(table, formula, family, weights = NULL, strata = NULL, cluster = NULL, where = NULL) {
  design <- design_of(table, weights, strata, cluster)
  if (!is.null(where)) design <- design[eval(str2lang(where), tables[[table]]), ]
  fit <- fitted(formula, design, family)
  term <- tail(attr(terms(fit), "term.labels"), 1)
  list(table = table, formula = formula, family = family, where = where,
       options = list(sampling_weights = weights, strata = strata, cluster = cluster),
       estimate = plain(coef(fit)), std_error = plain(SE(fit)), df = fit$df.residual,
       p_value = plain(coef(summary(fit))[, 4]), conf_low = plain(confint(fit)[, 1]),
       term = term, joint = c(regTermTest(fit, term)$p))
}
cholesterol <- "high_cholesterol ~ sex + age"
cases <- list(
  case("apistrat", "api00 ~ ell + meals", "gaussian", "pw", "stype"),
  case("apistrat", "api00 ~ ell + meals", "gaussian", "pw"),
  case("apistrat", "api00 ~ ell + meals", "gaussian", strata = "stype"),
  case("apistrat", "api00 ~ ell + stype", "gaussian", "pw", "stype", where = "meals > 50"),
  case("apistrat", "api00 ~ ell", "gaussian", "pw", "stype", "dnum", 'stype != "H" & meals < 40'),
  case("apistrat", "awards ~ ell + stype", "binomial", "pw", "stype"),
  case("apistrat", "enroll ~ ell + stype", "poisson", "pw", "stype"),
  case("apistrat", "enroll ~ ell + stype", "gamma", "pw", "stype", "dnum"),
  case("apiclus1", "api00 ~ ell + meals + stype", "gaussian", "pw", cluster = "dnum"),
  case("apiclus1", "awards ~ meals", "binomial", "pw", cluster = "dnum", where = 'stype != "E"'),
  case("nhanes", cholesterol, "binomial", "weight", "stratum", "psu"),
  case("nhanes", cholesterol, "poisson", "weight", "stratum", "psu"),
  case("nhanes", "high_cholesterol ~ sex", "poisson", "weight", "stratum", "psu",
       'race == "black" & age == "60+"'))

strat <- design_of("apistrat", "pw", "stype", NULL)
ordinal <- svyolr(stype ~ ell + meals, design_of("apistrat", "pw", NULL, "dnum"),
                  control = list(reltol = 1e-15))
by_awards <- svyby(~api00, ~awards, strat, svymean)
margins <- svypredmeans(svyglm(api00 ~ meals, strat), ~awards)
influence_of <- function(formula, family) {
  fit <- fitted(formula, strat, family)
  list(formula = formula, family = family, hat = plain(hatvalues(fit)[1:5]))
}
write_json(list(
  influence = list(influence_of("api00 ~ ell + meals", "gaussian"),
                   influence_of("awards ~ ell", "binomial"), influence_of("enroll ~ ell", "poisson")),
  cases = cases,
  ordinal = list(estimate = plain(coef(ordinal)), std_error = plain(SE(ordinal))),
  by_awards = list(estimate = plain(coef(by_awards)), std_error = plain(SE(by_awards))),
  margins = plain(coef(margins))
), "tests/r/surveys.json", digits = 11, auto_unbox = TRUE, null = "null")
