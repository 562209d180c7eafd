# Writes verbs.json: intervals, tests, selection and means for the less usual kinds of fit.
# Run from the project's root.
suppressMessages({library(jsonlite); library(MASS); library(sandwich); library(nnet)
                  library(ordinal); library(car); library(emmeans); library(survival)
                  library(glmnet)})
emm_options(msg.interaction = FALSE)
seats <- read.csv("src/betahat/sources/data/carseats.csv.gz", stringsAsFactors = TRUE)
seats$Shelf <- factor(seats$ShelveLoc, c("Bad", "Medium", "Good"), ordered = TRUE)
new <- seats[1:5, ]
tight <- glm.control(epsilon = 1e-14, maxit = 1000)
plain <- function(x) I(unname(as.numeric(x)))

# An unbalanced panel, in which no level is a singleton or has only zero counts.
set.seed(1)
panel <- expand.grid(year = 1:6, firm = 1:20)[-sample(120, 22), ]
n <- nrow(panel)
panel <- within(panel, {
  g <- factor(sample(c("a", "b", "c"), n, TRUE))
  x <- round(rnorm(n) + firm %% 3, 2)
  z <- round(rnorm(n), 2)
  u <- round(rnorm(n), 2)
  w <- round(runif(n, 0.5, 2), 2)
  team <- sample(25, n, TRUE)
  y <- round(firm %% 5 + year / 3 + x + (g == "b") * (1 + x) + rnorm(n), 2)
  k <- rpois(n, exp(1 + firm %% 3 / 4 + x / 4 + (g == "c") / 2))
  case <- as.integer(x + rlogis(n) > firm %% 3)
})
dummies <- transform(panel, firm = factor(firm), year = factor(year))

# Intervals.
weighted <- lm(Sales ~ Price + US, seats, weights = Age)
logged <- predict(glm(Price ~ Sales + US, gaussian("log"), seats, control = tight), new,
                  type = "response", se.fit = TRUE)
margin <- qt(0.95, 397) * sqrt(logged$se.fit^2 + logged$residual.scale^2)
by_link <- function(link) {
  fit <- clm(Shelf ~ Sales + US, data = seats, link = link, control = list(gradTol = 1e-10))
  lapply(predict(fit, new[c("Sales", "US")], interval = TRUE, level = 0.9), unname)
}
softmax <- multinom(ShelveLoc ~ Sales + US, seats, trace = FALSE, reltol = 1e-15, maxit = 1000)
on_log_odds <- sapply(1:5, simplify = "array", function(row) {
  grid <- ref_grid(softmax, at = list(Sales = new$Sales[row], US = new$US[row]))
  as.matrix(confint(regrid(grid, "logit"), level = 0.9, df = Inf, type = "response")[c(4, 7, 8)])
})
intervals <- list(
  weighted = unname(predict(weighted, new, interval = "prediction", weights = new$Age, level = 0.9)),
  logged = unname(cbind(logged$fit, logged$fit - margin, logged$fit + margin)),
  logit = by_link("logit"), probit = by_link("probit"), cloglog = by_link("cloglog"),
  multinomial = list(fit = t(on_log_odds[, 1, ]), lwr = t(on_log_odds[, 2, ]),
                     upr = t(on_log_odds[, 3, ])))

# Wald tests of a robust fit. Type III has Price at its mean, and factors that sum to zero.
huber <- function(formula, ...) rlm(formula, seats, acc = 1e-13, maxit = 500, ...)
terms_of <- function(table, rows) list(df = plain(table$Df[rows]), statistic = plain(table$F[rows]),
                                       p_value = plain(table$`Pr(>F)`[rows]))
whole <- huber(Sales ~ ShelveLoc * Price + US)
robust <- list(
  II = terms_of(Anova(whole), 1:4),
  III = terms_of(Anova(huber(Sales ~ ShelveLoc * I(Price - mean(Price)) + US,
                             contrasts = list(ShelveLoc = contr.sum)), type = 3), 2:5),
  nested = terms_of(linearHypothesis(whole, matchCoefs(whole, ":|US")), 2))

# Selection.
path <- function(fit, ...) {
  capture.output(chosen <- step(fit, ..., trace = 0))
  list(terms = I(sub("^[-+] ", "", as.character(chosen$anova$Step[-1]))),
       aic = plain(chosen$anova$AIC - tail(chosen$anova$AIC, 1) + AIC(chosen)))
}
selection <- list(
  multinomial = path(multinom(ShelveLoc ~ Sales + Price + Urban + Education + US, seats,
                              reltol = 1e-15, maxit = 1000, trace = FALSE)),
  ols = path(lm(y ~ firm + year + x * g + z * g + u, dummies, weights = w),
             scope = list(lower = ~ firm + year)),
  poisson = path(glm(k ~ firm + year + x * g + z + u, poisson, dummies, control = tight),
                 scope = list(lower = ~ firm + year)),
  logit = path(clogit(case ~ x + g + z + u + strata(firm), panel),
               scope = list(lower = ~ strata(firm))))

# Means and influence, with the fixed effects as indicators.
means_of <- function(fit, ...) {
  grid <- emmeans(fit, "g", type = "response", ...)
  s <- summary(grid)
  p <- summary(pairs(grid))
  list(estimate = plain(s[[2]]), std_error = plain(s$SE), pairs = plain(p[[2]]),
       pair_errors = plain(p$SE))
}
linear <- lm(y ~ x * g + firm + year, dummies, weights = w)
counts <- glm(k ~ x * g + firm + year, poisson, dummies, control = tight)
influence_of <- function(fit) list(hat = plain(hatvalues(fit)), std_resid = plain(rstandard(fit)))
absorbed <- list(
  classical = means_of(linear),
  HC1 = means_of(linear, vcov. = vcovHC(linear, "HC1")),
  team = means_of(linear, vcov. = vcovCL(linear, panel$team, "HC1")),
  # fixest's correction.
  poisson = means_of(counts, vcov. = vcov(counts) * (n - 1) / df.residual(counts)),
  ols_influence = influence_of(lm(y ~ x + g + firm, dummies, weights = w)),
  poisson_influence = influence_of(glm(k ~ x + g + firm, poisson, dummies, control = tight)))

# Effects of penalised fits, from glmnet's predictions.
columns <- function(rows) model.matrix(~ Sales + Price + Urban, rows)[, -1]
effects_of <- function(y, family) {
  fit <- glmnet(columns(seats), y, family, alpha = 0.5, lambda = 0.01, control = list(thresh = 1e-22))
  average <- function(...) {
    colMeans(as.matrix(drop(predict(fit, columns(transform(seats, ...)), type = "response"))))
  }
  list(slope = plain((average(Price = Price + 1e-3) - average(Price = Price - 1e-3)) / 2e-3),
       no = plain(average(Urban = no)), yes = plain(average(Urban = yes)))
}
no <- factor("No", c("No", "Yes"))
yes <- factor("Yes", c("No", "Yes"))
penalized <- list(Advertising = effects_of(seats$Advertising, "poisson"),
                  US = effects_of(seats$US, "binomial"),
                  ShelveLoc = effects_of(seats$ShelveLoc, "multinomial"))

inflation <- plain(vif(lm(Age ~ Sales + poly(Price, 2) + ShelveLoc + CompPrice, seats))[, 1])

write_json(list(panel = as.list(panel), intervals = intervals, robust = robust,
                selection = selection, absorbed = absorbed, penalized = penalized, vif = inflation),
           "tests/r/verbs.json", digits = 11, auto_unbox = TRUE)
