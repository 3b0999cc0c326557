steps: 150
learning_rate: 0.08
