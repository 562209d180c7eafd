# Linear predictors, their terms, and relativities. Run from this folder: Rscript explain.R
library(splines)
library(jsonlite)

claims <- na.omit(read.csv("../../examples/data/claims.csv"))
fit <- glm(claims ~ ns(age, 3) + area + log(car_value) * fuel + offset(log(years)), poisson, claims,
           control = list(epsilon = 1e-14))
rows <- head(claims, 5)
columns <- model.matrix(fit)[1:5, ]
terms <- t(rowsum(t(columns) * coef(fit), attr(model.matrix(fit), "assign")))
rate <- function(age = 40, area = "city", car_value = 15000, fuel = "diesel") {
  unname(predict(fit, data.frame(age, area, car_value, fuel, years = 1), type = "response"))
}
answers <- list(
  link = unname(predict(fit, rows)), columns = unname(columns), terms = unname(terms),
  base = rate(), age = rate(age = c(40, 18, 70)) / rate(),
  area = rate(area = sort(unique(claims$area))) / rate(), petrol = rate(fuel = "petrol") / rate(),
  rows = as.vector(table(claims$area)), exposure = as.vector(tapply(claims$years, claims$area, sum))
)
writeLines(toJSON(answers, digits = I(15), auto_unbox = TRUE), "explain.json")
