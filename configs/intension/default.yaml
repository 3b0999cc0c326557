# The defaults of IntensionSettings.
