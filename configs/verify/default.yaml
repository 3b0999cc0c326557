min_confidence: 0.9
