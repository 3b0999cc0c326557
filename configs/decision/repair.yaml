# The defaults of DecisionSettings.
