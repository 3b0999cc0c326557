path: data/example/dirty.csv
key: order_id
rules: data/example/rules.txt
truth: data/example/clean.csv
