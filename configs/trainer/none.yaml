# Keep the intension's initial weights.
steps: 0
