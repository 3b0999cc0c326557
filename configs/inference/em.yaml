# The defaults of InferenceSettings.
