# SKAT-O by R's SKAT, from its own set files.
# Arguments: "prepare", a PLINK prefix, a SetID file and the prefix of the set files; or
# "test", that prefix, a table of samples in the .fam's order, the family, covariates, and the output.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(SKAT))

if (arguments[1] == "prepare") {
  plink <- paste0(arguments[2], c(".bed", ".bim", ".fam"))
  out <- paste0(arguments[4], c(".SSD", ".info"))
  Generate_SSD_SetID(plink[1], plink[2], plink[3], arguments[3], out[1], out[2])
} else {
  table <- read.delim(arguments[3])
  family <- arguments[4]
  model <- reformulate(strsplit(arguments[5], ",")[[1]], family)
  type <- if (family == "linear") "C" else "D"
  null <- SKAT_Null_Model(model, data = table, out_type = type, Adjustment = FALSE)
  sets <- Open_SSD(paste0(arguments[2], ".SSD"), paste0(arguments[2], ".info"))
  start <- proc.time()[["elapsed"]]
  results <- SKAT.SSD.All(sets, null, method = "SKATO")$results
  results$seconds <- proc.time()[["elapsed"]] - start
  write.csv(results, arguments[6], row.names = FALSE)
}
