"""The network: event embedding, LFM2 backbone and heads."""
