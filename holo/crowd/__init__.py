"""Truth inference: estimate each task's true answer from the answers of several workers."""
