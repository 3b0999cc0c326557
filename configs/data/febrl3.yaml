task: dedupe
path: ${benchmarks}/matching/febrl3/records.csv
key: id
truth: ${benchmarks}/matching/febrl3/clusters.csv
