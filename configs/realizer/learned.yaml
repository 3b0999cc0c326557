# All built-in error types, with rates fitted by EM.
enabled: true
