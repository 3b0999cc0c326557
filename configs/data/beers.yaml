path: ${benchmarks}/cleaning/beers/dirty.csv
rules: ${benchmarks}/cleaning/beers/constraints.txt
truth: ${benchmarks}/cleaning/beers/clean.csv
