"""Error detection: the detectors, the cell classifier, their combinations, and active learning."""
