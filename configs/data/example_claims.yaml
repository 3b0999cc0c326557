task: verify
path: data/example/company/claims.csv
reference: data/example/company/facts.csv
truth: data/example/company/claims.csv
