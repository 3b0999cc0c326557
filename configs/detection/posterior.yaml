# The posterior, plus the classifier for cells that the posterior does not flag.
