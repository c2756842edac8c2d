# Fit each variant with coxph. Arguments: a table of time, event, covariates and variants (g_*),
# and a file for each variant's effect, standard error, likelihood-ratio statistic and seconds.
library(survival)
paths <- commandArgs(trailingOnly = TRUE)
table <- read.delim(paths[1])
is_variant <- startsWith(names(table), "g_")
outcome <- Surv(table$time, table$event)
covariates <- as.matrix(table[!is_variant & !names(table) %in% c("time", "event")])
null <- coxph(outcome ~ covariates)
fit_variant <- function(g) {
  seconds <- system.time(fit <- coxph(outcome ~ g + covariates), gcFirst = FALSE)[["elapsed"]]
  ratio <- 2 * (fit$loglik[2] - null$loglik[2])
  c(beta = coef(fit)[[1]], se = sqrt(fit$var[1, 1]), ratio = ratio, seconds = seconds)
}
write.csv(t(sapply(table[is_variant], fit_variant)), paths[2])
