path: ${benchmarks}/cleaning/hospital/dirty.csv
rules: ${benchmarks}/cleaning/hospital/constraints.txt
truth: ${benchmarks}/cleaning/hospital/clean.csv
