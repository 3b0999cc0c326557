path: ${benchmarks}/cleaning/rayyan/dirty.csv
truth: ${benchmarks}/cleaning/rayyan/clean.csv
