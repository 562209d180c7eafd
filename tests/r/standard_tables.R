# Writes tests/data/standard, the tables that mixed.R and gam.R fit. Run from the project's root.
keep <- function(name, d, columns = names(d)) {
  d <- na.omit(as.data.frame(d)[columns])
  names(d) <- tolower(gsub(".", "_", columns, fixed = TRUE))
  write.csv(d, sprintf("tests/data/standard/%s.csv", name), row.names = FALSE, quote = FALSE)
}
keep("sleepstudy", lme4::sleepstudy)
keep("dyestuff", lme4::Dyestuff)
keep("dyestuff2", lme4::Dyestuff2)
keep("pastes", lme4::Pastes, c("strength", "batch", "cask"))
keep("penicillin", lme4::Penicillin)
keep("cake", lme4::cake, c("angle", "recipe", "temp", "replicate"))
keep("cbpp", transform(lme4::cbpp, period = paste0("p", period)))
keep("grouseticks", lme4::grouseticks, c("TICKS", "YEAR", "HEIGHT", "BROOD", "LOCATION", "INDEX"))
keep("oats", setNames(MASS::oats, c("block", "variety", "nitrogen", "yield")))
keep("bacteria", transform(MASS::bacteria, y = (y == "y") + 0), c("y", "trt", "week", "ID"))
keep("epil", MASS::epil, c("y", "trt", "base", "age", "period", "subject"))
keep("mcycle", MASS::mcycle)
keep("machines", nlme::Machines)
keep("orthodont", nlme::Orthodont)
keep("chickweight", ChickWeight)
keep("airquality", airquality)
keep("trees", trees)
keep("nottem", data.frame(temp = c(nottem), month = c(cycle(nottem)), year = c(floor(time(nottem)))))

# Made up: Gu and Wahba's four curves, of which the last is flat, with a response for each family.
set.seed(1)
d <- round(mgcv::gamSim(1, 300, verbose = FALSE)[c("y", "x0", "x1", "x2", "x3", "f")], 4)
d <- transform(d, g = sample(c("a", "b", "c"), 300, TRUE), site = sample(15, 300, TRUE),
               w = round(runif(300, 0.5, 3), 2), trials = sample(3:12, 300, TRUE))
eta <- with(d, (f - 8) / 4 + rnorm(15, sd = 0.5)[site])
keep("curves", transform(d, f = NULL, y_site = round(eta + rnorm(300, sd = 0.5), 4),
  event = rbinom(300, 1, plogis(eta)), events = rbinom(300, trials, plogis(eta)),
  count = rpois(300, w * exp(eta)), cost = round(rgamma(300, 4, 4 / exp(eta / 2)), 4)))
