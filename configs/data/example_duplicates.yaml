task: dedupe
path: data/example/dirty.csv
key: order_id
truth: data/example/clusters.csv
