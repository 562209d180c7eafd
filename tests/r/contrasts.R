# Writes contrasts.json, from R's warpbreaks and ToothGrowth and the bundled Carseats table.
# Run from the project's root.
suppressMessages({library(jsonlite); library(sandwich); library(emmeans); library(lmerTest)})
emm_options(msg.interaction = FALSE, lmer.df = "satterthwaite")
seats <- read.csv("src/betahat/sources/data/carseats.csv.gz", stringsAsFactors = TRUE)
breaks <- transform(warpbreaks, tension = factor(as.character(tension)))[-c(1, 2, 30), ]
sleep <- transform(sleepstudy, Subject = as.character(Subject))[-c(3, 14, 15, 60), ]
tight <- glm.control(epsilon = 1e-14, maxit = 1000)
plain <- function(x) I(unname(as.numeric(x)))

tested <- function(contrasts, adjust = "none") {
  s <- summary(contrasts, infer = TRUE, adjust = adjust, type = "response")
  n <- ncol(s) - ("null" %in% names(s))
  list(estimate = plain(s[[attr(s, "estName")]]), std_error = plain(s$SE),
       p_value = plain(s$p.value), conf_low = plain(s[[n - 3]]), conf_high = plain(s[[n - 2]]))
}
# `ours` is the formula and options of the same fit in betahat.
record <- function(table, ours, fit, factor, by = NULL, ...) {
  grid <- emmeans(fit, factor, by = by, ...)
  rest <- length(levels(grid)[[factor]]) - 1
  own <- list(rest = c(-1, rep(1 / rest, rest)), ends = c(-1, rep(0, rest - 1), 1))
  list(table = table, fit = ours, factor = factor, by = by, weights = own,
       vcov = unname(vcov(regrid(grid))), poly = tested(contrast(grid, "poly")),
       own = sapply(c("none", "holm", "sidak"), tested, contrasts = contrast(grid, own),
                    simplify = FALSE),
       twice = if (length(by)) tested(contrast(pairs(grid), "pairwise", by = "contrast")))
}
teeth <- lm(len ~ factor(dose) * supp, ToothGrowth)
shelves <- lm(Sales ~ ShelveLoc * US + Price, seats)
means <- list(
  record("ToothGrowth", list(formula = "len ~ C(dose) * supp"), teeth, "dose", "supp"),
  record("ToothGrowth", list(formula = "len ~ C(dose, poly) * supp", vcov = "HC3"), teeth, "dose",
         "supp", vcov. = vcovHC(teeth)),
  record("seats", list(formula = "Sales ~ ShelveLoc * US + Price", cluster = "Education"), shelves,
         "ShelveLoc", "US", vcov. = vcovCL(shelves, ~Education), df = 8),
  record("breaks", list(formula = "breaks ~ tension * wool", model = "poisson"),
         glm(breaks ~ tension * wool, poisson, breaks, control = tight), "tension", "wool"),
  record("seats", list(formula = "US ~ ShelveLoc * Urban + Sales", model = "logit"),
         glm(US ~ ShelveLoc * Urban + Sales, binomial, seats, control = tight), "ShelveLoc",
         "Urban"),
  record("sleep", list(formula = "Reaction ~ C(Days) + (1 | Subject)", model = "mixed"),
         lmer(Reaction ~ factor(Days) + (1 | Subject), sleep), "Days"),
  record("sleep", list(formula = "Reaction ~ C(Days) | Subject", model = "ols"),
         lm(Reaction ~ factor(Days) + Subject, sleep), "Days"))

slopes <- emtrends(lm(Sales ~ Price * ShelveLoc, seats), "ShelveLoc", var = "Price")
trends <- lm(Sales ~ C(factor(Education), contr.poly) * US + Price, seats)
write_json(list(tables = lapply(list(breaks = breaks, ToothGrowth = ToothGrowth, sleep = sleep),
                                as.list),
                means = means, slopes = tested(pairs(slopes)),
                trends = unname(coef(summary(trends))[, 1:2])),
           "tests/r/contrasts.json", digits = 11, auto_unbox = TRUE, null = "null", na = "null")
