# Writes means.json, from the bundled Carseats table and R's warpbreaks and ToothGrowth.
# Run from the project's root.
suppressMessages({library(jsonlite); library(MASS); library(sandwich); library(nnet)
                  library(ordinal); library(car); library(emmeans); library(marginaleffects)})
emm_options(msg.interaction = FALSE)
seats <- read.csv("src/betahat/sources/data/carseats.csv.gz", stringsAsFactors = TRUE)
seats$Shelf <- factor(seats$ShelveLoc, c("Bad", "Medium", "Good"), ordered = TRUE)
seats$town <- as.numeric(seats$Urban == "Yes")
breaks <- transform(warpbreaks, tension = factor(as.character(tension)))[-c(1, 2, 30), ]
gappy <- subset(seats, !(ShelveLoc == "Good" & US == "No"))
tight <- glm.control(epsilon = 1e-14, maxit = 1000)
plain <- function(x) I(unname(as.numeric(x)))

tested <- function(contrasts, adjust) {
  s <- summary(contrasts, infer = TRUE, adjust = adjust)
  n <- ncol(s) - ("null" %in% names(s))
  list(contrast = I(as.character(s$contrast)), estimate = plain(s[[attr(s, "estName")]]),
       std_error = plain(s$SE), p_value = plain(s$p.value),
       conf_low = plain(s[[n - 3]]), conf_high = plain(s[[n - 2]]))
}
# `ours` is the formula and options of the same fit in betahat.
record <- function(name, table, ours, fit, factors, by = NULL, at = list(), ...) {
  classes <- if (inherits(fit, c("clm", "multinom"))) all.vars(formula(fit))[1]
  grid <- emmeans(fit, factors, by = c(by, classes), at = at, type = "response", ...)
  s <- summary(grid)
  every <- pairs(grid)
  list(name = name, table = table, fit = ours, factors = I(factors), by = I(as.character(by)),
       at = if (length(at)) at,
       means = list(estimate = plain(s[[attr(s, "estName")]]), std_error = plain(s$SE),
                    conf_low = plain(s[[ncol(s) - 1]]), conf_high = plain(s[[ncol(s)]])),
       pairs = sapply(c("tukey", "holm", "bonferroni", "none"), tested, contrasts = every,
                      simplify = FALSE),
       control = tested(contrast(grid, "trt.vs.ctrl"), "sidak"),
       differences = tested(pairs(regrid(grid)), "none"))
}
linear <- function(name, table, text, ...) {
  fit <- eval(bquote(lm(.(as.formula(gsub("C(", "factor(", text, fixed = TRUE))), .(as.name(table)))))
  record(name, table, list(formula = text, model = "ols"), fit, ...)
}
general <- function(name, text, family, ours, ...) {
  fit <- eval(bquote(glm(.(as.formula(text)), .(family), seats, control = tight)))
  record(name, "seats", list(formula = text, model = "glm", family = ours, link = family$link), fit, ...)
}
robust_errors <- lm(Sales ~ ShelveLoc + US + Price, seats)
classes <- multinom(ShelveLoc ~ US * Urban + Sales, seats, reltol = 1e-16, maxit = 2000, trace = FALSE)
ordered <- clm(Shelf ~ US * Urban + Sales, data = seats, control = list(gradTol = 1e-11))
means <- list(
  linear("two factors", "breaks", "breaks ~ wool * tension", c("wool", "tension")),
  linear("by", "breaks", "breaks ~ wool * tension", "tension", by = "wool"),
  linear("coded number", "ToothGrowth", "len ~ supp * C(dose)", "dose"),
  linear("covariates", "seats", "Sales ~ ShelveLoc * log(Price) + US * town + poly(Age, 2)", "ShelveLoc"),
  linear("at", "seats", "Sales ~ poly(Price, 2) * US + ShelveLoc", "Price", by = "US",
         at = list(Price = c(80, 100, 140), ShelveLoc = c("Bad", "Good"))),
  linear("no intercept", "seats", "Sales ~ 0 + ShelveLoc + C(Education) + Price", "Education"),
  linear("empty cell", "gappy", "Sales ~ ShelveLoc * US + Urban", c("ShelveLoc", "US")),
  linear("beside an empty cell", "gappy", "Sales ~ ShelveLoc * US + Urban", "Urban"),
  record("HC3", "seats", list(formula = "Sales ~ ShelveLoc + US + Price", model = "ols", vcov = "HC3"),
         robust_errors, "ShelveLoc", vcov. = vcovHC(robust_errors)),
  general("logit", "US ~ ShelveLoc * Urban + Sales", binomial(), "binomial", "ShelveLoc"),
  general("probit", "US ~ ShelveLoc + Urban + Sales", binomial("probit"), "binomial", "ShelveLoc"),
  general("exposure", "Advertising ~ ShelveLoc + Urban + offset(log(Population))", poisson(),
          "poisson", "ShelveLoc"),
  general("rates", "Advertising ~ ShelveLoc + Urban + offset(log(Population))", poisson(),
          "poisson", "ShelveLoc", at = list(Population = 1)),
  general("inverse", "Price ~ ShelveLoc + Urban + Sales", Gamma(), "gamma", "ShelveLoc"),
  record("multinomial", "seats", list(formula = "ShelveLoc ~ US * Urban + Sales", model = "multinomial"),
         classes, "US", df = Inf),
  record("ordinal", "seats", list(formula = "ShelveLoc ~ US * Urban + Sales", model = "ordinal",
                                  order = levels(seats$Shelf)), ordered, "US", mode = "prob"))

logged <- emmeans(lm(log(breaks) ~ wool + tension, breaks), "tension", type = "response")
geometric <- list(means = plain(summary(logged)$response), pairs = tested(pairs(logged), "tukey"))

options(marginaleffects_numDeriv = list(method = "Richardson"))
risk <- glm(US ~ ShelveLoc * Urban + Sales, binomial, seats, control = tight)
kept <- function(x, keys) as.data.frame(x)[intersect(c(keys, "estimate", "std.error"), names(x))]
good <- subset(seats, ShelveLoc == "Good")
keys <- c("term", "contrast", "Urban")
observed <- list(
  means = kept(avg_predictions(risk, variables = "ShelveLoc", by = c("Urban", "ShelveLoc"),
                               type = "response"), c("Urban", "ShelveLoc")),
  subgroup = kept(avg_comparisons(risk, variables = c("ShelveLoc", "Urban"), newdata = good), keys),
  by = kept(avg_comparisons(risk, variables = "ShelveLoc", by = "Urban"), keys),
  log_ratios = kept(avg_comparisons(risk, comparison = "lnratioavg"), keys))

options(contrasts = c("contr.sum", "contr.poly"))
third <- function(ours, fit, ...) {
  found <- Anova(fit, type = 3, ...)
  found <- found[!rownames(found) %in% c("(Intercept)", "Residuals"), ]
  list(fit = ours, p_value = plain(found[[ncol(found)]]))
}
# Numbers are centred, but for a formula that lacks their margins and would then be another model.
centred <- transform(seats, Price = Price - mean(Price), Sales = Sales - mean(Sales))
linear <- function(text) lm(text, if (grepl("* Price", text, fixed = TRUE)) centred else seats)
each_linear <- lapply(c("Sales ~ ShelveLoc * US * Urban", "Sales ~ ShelveLoc * US * Price",
                        "Sales ~ US + US:ShelveLoc + Urban * poly(Price, 2)",
                        "Sales ~ 0 + ShelveLoc * US", "Sales ~ Price:US + Price:US:ShelveLoc"),
                      function(text) third(list(formula = text, model = "ols"), linear(text)))
two_way <- "Sales ~ ShelveLoc * US"
type_3 <- c(each_linear, list(
  third(list(formula = two_way, model = "ols", vcov = "HC3"), lm(two_way, seats), white.adjust = "hc3"),
  third(list(formula = "US ~ ShelveLoc * Urban + Urban * Sales", model = "logit"),
        glm(US ~ ShelveLoc * Urban + Urban * Sales, binomial, centred, control = tight)),
  third(list(formula = "Advertising ~ ShelveLoc * Urban + offset(log(Population))", model = "glm",
             family = "quasipoisson"),
        glm(Advertising ~ ShelveLoc * Urban + offset(log(Population)), quasipoisson, seats,
            control = tight), test = "F")))
# car refits these models loosely or not at all, so their columns are dropped here.
x <- model.matrix(~ US * Urban, seats)[, -1]
by_refits <- function(ours, deviance_of, df) {
  gains <- sapply(1:3, function(j) deviance_of(x[, -j])) - deviance_of(x)
  list(fit = c(list(formula = "ShelveLoc ~ US * Urban"), ours), p_value = pchisq(gains, df, lower.tail = FALSE))
}
type_3 <- c(type_3, list(
  by_refits(list(model = "multinomial"), function(z) {
    deviance(multinom(seats$ShelveLoc ~ z, reltol = 1e-16, trace = FALSE))
  }, 2),
  by_refits(list(model = "ordinal", order = levels(seats$Shelf)), function(z) {
    -2 * clm(seats$Shelf ~ z)$logLik
  }, 1)))

tables <- list(breaks = as.list(breaks), ToothGrowth = as.list(ToothGrowth))
write_json(list(tables = tables, means = means, geometric = geometric, observed = observed,
                type_3 = type_3), "tests/r/means.json", digits = 11, auto_unbox = TRUE,
           null = "null", na = "null")
