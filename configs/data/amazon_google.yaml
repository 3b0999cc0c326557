task: link
path: ${benchmarks}/matching/amazon_google/left.csv
right: ${benchmarks}/matching/amazon_google/right.csv
key: id
truth: ${benchmarks}/matching/amazon_google/matches.csv
