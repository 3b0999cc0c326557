task: multijoin
path: data/example/papers/papers.csv
tables:
  authors: data/example/papers/authors.csv
  institutes: data/example/papers/institutes.csv
condition: >-
  jaccard(papers.author, authors.name, grams=2) >= 0.3
  and jaccard(authors.institute, institutes.name, grams=2) >= 0.3
labels: data/example/papers/answers.csv
truth: data/example/papers/truth.csv
