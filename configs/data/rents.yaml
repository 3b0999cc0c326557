path: ${benchmarks}/cleaning/rents/dirty.csv
truth: ${benchmarks}/cleaning/rents/clean.csv
