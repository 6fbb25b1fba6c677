"""Many runs of one config: folds, seeds, label budgets, controls and a grid."""
