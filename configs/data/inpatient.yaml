path: ${benchmarks}/cleaning/inpatient/dirty.csv
truth: ${benchmarks}/cleaning/inpatient/clean.csv
