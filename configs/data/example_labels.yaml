task: consensus
path: data/example/labels/labels.csv
pairs: data/example/labels/pairs.csv
truth: data/example/labels/truth.csv
