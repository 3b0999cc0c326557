task: dedupe
path: ${benchmarks}/matching/cora/records.csv
key: id
truth: ${benchmarks}/matching/cora/clusters.csv
