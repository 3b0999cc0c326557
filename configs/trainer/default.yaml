# The defaults of TrainerSettings.
