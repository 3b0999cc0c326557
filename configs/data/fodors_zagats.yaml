task: link
path: ${benchmarks}/matching/fodors_zagats/left.csv
right: ${benchmarks}/matching/fodors_zagats/right.csv
key: id
truth: ${benchmarks}/matching/fodors_zagats/matches.csv
