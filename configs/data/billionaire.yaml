path: ${benchmarks}/cleaning/billionaire/dirty.csv
truth: ${benchmarks}/cleaning/billionaire/clean.csv
