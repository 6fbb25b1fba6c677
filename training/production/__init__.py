"""Keeping a champion: retraining, promotion and cleaning."""
