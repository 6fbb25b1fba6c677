"""Using a trained model: its bundle, batch scoring, input validation, explanations and the server."""
