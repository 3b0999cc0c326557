task: link
path: ${benchmarks}/matching/dblp_acm/left.csv
right: ${benchmarks}/matching/dblp_acm/right.csv
key: id
truth: ${benchmarks}/matching/dblp_acm/matches.csv
