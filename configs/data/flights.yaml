path: ${benchmarks}/cleaning/flights/dirty.csv
rules: ${benchmarks}/cleaning/flights/constraints.txt
truth: ${benchmarks}/cleaning/flights/clean.csv
