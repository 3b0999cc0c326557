# Only the statistical outlier detectors.
combine: union
detectors: histogram,gaussian,mixture
