# The posterior without adjustments. Labels still apply.
disabled_adjustments: >-
  alternative_discount, prior_smoothing, unseen_value_smoothing, rule_reweighting, source_vote,
  row_attribution, new_entity_discount, label_calibration, external_predictions, detector_evidence
