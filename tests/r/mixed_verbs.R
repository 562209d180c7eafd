# Writes mixed_verbs.json, from a made-up unbalanced trial and Yates's (1935) oats, as MASS has them.
# Run from the project's root.
suppressMessages({library(jsonlite); library(lmerTest); library(emmeans); library(mgcv)})
emm_options(msg.interaction = FALSE, lmer.df = "satterthwaite")
plain <- function(x) I(unname(as.numeric(x)))
set.seed(23)
site <- rep(1:14, times = sample(5:22, 14, TRUE))
n <- length(site)
trial <- data.frame(site = sprintf("s%02d", site), arm = letters[site %% 3 + 1],
                    dose = sample(c("d1", "d2", "d3"), n, TRUE, c(3, 2, 1)), x = round(rnorm(n), 3),
                    t = round(runif(n), 3), stringsAsFactors = TRUE)
eta <- with(trial, 0.5 * x + (arm == "b") + 0.5 * (dose == "d3")) + rnorm(14)[site]
trial$y <- round(eta + 0.6 * rnorm(14)[site] * trial$x + rnorm(n), 3)
trial$event <- rbinom(n, 1, plogis(eta - 0.5))
trial$wave <- round(with(trial, sin(6 * t) + 0.3 * x + 0.4 * (dose == "d2")) + rnorm(n, sd = 0.5), 3)
oats <- with(MASS::oats, data.frame(block = B, variety = V, nitrogen = N, y = Y))
tight <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))

table_of <- function(s) {
  list(estimate = plain(s[[attr(s, "estName")]]), std_error = plain(s$SE), df = plain(s$df),
       conf_low = plain(s$lower.CL), conf_high = plain(s$upper.CL))
}
record <- function(table, text, factor) {
  fit <- eval(bquote(lmer(.(as.formula(text)), .(as.name(table)), control = tight)))
  tests <- function(type) {
    a <- anova(fit, type = type)
    list(df = plain(a$NumDF), df_denominator = plain(a$DenDF), statistic = plain(a$`F value`),
         p_value = plain(a$`Pr(>F)`))
  }
  grid <- emmeans(fit, factor)
  compared <- function(adjust) {
    s <- summary(pairs(grid), infer = TRUE, adjust = adjust)
    c(table_of(s), list(p_value = plain(s$p.value)))
  }
  joint <- contest(fit, diag(length(fixef(fit)))[2:4, ])
  list(table = table, formula = text, factor = factor,
       anova = sapply(c("I", "II", "III"), tests, simplify = FALSE), means = table_of(summary(grid)),
       pairs = sapply(c("tukey", "holm", "none"), compared, simplify = FALSE),
       joint = plain(joint[c("F value", "DenDF", "Pr(>F)")]), hat = plain(hatvalues(fit)))
}
smooth <- gam(wave ~ dose + x + s(t, bs = "cr"), data = trial, method = "REML")
tested <- anova(smooth)
weighted <- lmer(y ~ arm * dose + (1 | site), trial, weights = exp(3 * t), control = tight)
write_json(list(
  tables = list(trial = trial, oats = oats),
  linear = list(record("oats", "y ~ variety * nitrogen + (1 | block/variety)", "variety"),
                record("trial", "y ~ arm * dose + (1 | site)", "arm"),
                record("trial", "y ~ arm + dose + x + (x | site)", "dose")),
  weighted = sapply(c("I", "II", "III"), function(type) plain(anova(weighted, type = type)$`F value`), simplify = FALSE),
  smooth = list(statistic = plain(c(tested$pTerms.table[, "F"], tested$s.table[, "F"])),
                means = table_of(summary(emmeans(smooth, "dose"))))
), "tests/r/mixed_verbs.json", dataframe = "columns", digits = 10, auto_unbox = TRUE)
