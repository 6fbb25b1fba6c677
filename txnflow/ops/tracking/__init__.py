"""MLflow and Weights & Biases: metrics, and the registry of models."""
