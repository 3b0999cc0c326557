min_confidence: 0.95
