combine: union
detectors: classifier
