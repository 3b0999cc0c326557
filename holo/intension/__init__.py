"""The intension: a log-linear model of P(true value | rest of the row), and the statistics that it reads."""
