# No weights for individual contexts.
features: pooled_lift,max_lift,min_lift,max_fraction,unseen_value,singleton,trend,user_rule_violations,learned_rule_violations
