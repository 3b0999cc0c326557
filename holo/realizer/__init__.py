"""The realizer: a noisy channel model of P(observed value | true value), as a mixture of error types."""
