# One EM iteration, on counts that include the erroneous cells.
rounds: 1
