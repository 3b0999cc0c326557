task: link
path: ${benchmarks}/matching/abt_buy/left.csv
right: ${benchmarks}/matching/abt_buy/right.csv
key: id
truth: ${benchmarks}/matching/abt_buy/matches.csv
