# No error model: an erroneous value is independent of the true value.
enabled: false
