"""Judge claims against a reference table of facts, with mined Horn rules."""
