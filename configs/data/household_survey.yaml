path: ${benchmarks}/cleaning/household_survey/dirty.csv
truth: ${benchmarks}/cleaning/household_survey/clean.csv
