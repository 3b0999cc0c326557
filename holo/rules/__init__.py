"""The rule language: parsing, implication, violation counting and the `check` command."""
