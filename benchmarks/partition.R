# Time the R package partition. Arguments: a table, a partitioner as runs.csv names it, a threshold.
# Prints the seconds, and the number of features that are left.
suppressMessages(library(partition))
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1])
partitioner <- switch(arguments[2],
  icc = part_icc(),
  icc_spearman = part_icc(spearman = TRUE),
  minr2 = part_minr2(),
  pc1 = part_pc1(),
  stdmi = part_stdmi(),
  kmeans = part_kmeans()
)
threshold <- as.numeric(arguments[3])
invisible(partition(table[, 1:20], threshold, partitioner)) # loads and compiles
seconds <- system.time(result <- partition(table, threshold, partitioner))[["elapsed"]]
cat(seconds, nrow(mapping_key(result)), "\n")
