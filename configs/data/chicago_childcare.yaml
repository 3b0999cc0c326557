task: dedupe
path: ${benchmarks}/matching/chicago_childcare/records.csv
key: id
truth: ${benchmarks}/matching/chicago_childcare/clusters.csv
