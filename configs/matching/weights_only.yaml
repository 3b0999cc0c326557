# Only the Fellegi-Sunter weights, without self-training.
weighing:
  self_teaching: false
