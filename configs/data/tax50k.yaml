path: ${benchmarks}/cleaning/tax50k/dirty.csv
rules: ${benchmarks}/cleaning/tax50k/constraints.txt
truth: ${benchmarks}/cleaning/tax50k/clean.csv
