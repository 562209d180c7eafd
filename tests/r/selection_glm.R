# Stepwise selection of generalised linear and ordinal models.
# Run from the repository's root: Rscript tests/r/selection_glm.R
library(MASS)
d <- read.csv("tests/data/mixed.csv", stringsAsFactors = TRUE)
d$three <- factor(d$three, c("top", "mid", "low"), ordered = TRUE)
tight <- glm.control(1e-12, 100)
fits <- list(
  poisson = glm(s ~ x + z + u + g + h + offset(log(m)), poisson, d, control = tight),
  negative_binomial = glm.nb(I(s^2) ~ x + z + u + g + h, d, control = tight),
  probit = glm(b ~ x + z + u + g + h, binomial("probit"), d, control = tight),
  ordinal = ordinal::clm(three ~ x + z + u + g + h, data = d)
)
answers <- lapply(fits, function(fit) {
  chosen <- stepAIC(fit, direction = "both", trace = 0)
  list(terms = I(attr(terms(chosen), "term.labels")), aic = AIC(chosen))
})
jsonlite::write_json(answers, "tests/r/selection_glm.json", auto_unbox = TRUE, digits = NA)
