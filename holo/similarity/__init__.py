"""String similarity: edit operations, TF-IDF vectors and nearest-neighbour search."""
