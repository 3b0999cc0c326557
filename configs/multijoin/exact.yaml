tolerance: 0.0
