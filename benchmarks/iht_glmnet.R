# One side of benchmarks.iht: Rscript iht_glmnet.R FOLDER FAMILY THREADS
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[1], name)
table <- read.delim(path("pheno.tsv"), row.names = 1)
n_fixed <- ncol(table) - 1
x <- c(unlist(table[-1], use.names = FALSE), readBin(path("x.bin"), "double", file.size(path("x.bin")) / 8))
dim(x) <- c(nrow(table), length(x) / nrow(table))
invisible(gc())

# Folds run in parallel if doMC is installed. The path stops once it holds 100 variants, which
# is past the least loss, and far quicker than the whole path.
parallel <- requireNamespace("doMC", quietly = TRUE)
if (parallel) doMC::registerDoMC(as.integer(arguments[3]))
set.seed(0)
seconds <- system.time(fit <- cv.glmnet(
  x, table$trait,
  family = if (arguments[2] == "linear") "gaussian" else "binomial", nfolds = 5,
  penalty.factor = rep(0:1, c(n_fixed, ncol(x) - n_fixed)), dfmax = n_fixed + 100, parallel = parallel
))[["elapsed"]]

entry <- function(rule) {
  rows <- which(coef(fit, s = rule)[-(1:(n_fixed + 1))] != 0) - 1
  sprintf('"cv.glmnet, %s": [%s]', rule, paste(c(seconds, sprintf("%d", rows)), collapse = ", "))
}
writeLines(sprintf("{%s, %s}", entry("lambda.1se"), entry("lambda.min")), path("result.json"))
