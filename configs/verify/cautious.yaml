min_confidence: 0.97
