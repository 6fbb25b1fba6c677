"""MLflow and Weights & Biases: experiment tracking and the model registry."""
