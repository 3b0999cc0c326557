task: dedupe
path: ${benchmarks}/matching/historical_50k/records.csv
key: id
truth: ${benchmarks}/matching/historical_50k/clusters.csv
