combine: min_k
