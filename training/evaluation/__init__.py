"""The arms, their calibration and their metrics."""
