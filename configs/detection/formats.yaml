# Only the detectors of malformed values. Add your own with detection.custom=module:Class.
combine: union
detectors: missing,type,pattern,spelling
