deciding:
  min_probability: 0.95
