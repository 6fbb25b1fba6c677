"""The five stages, each a function from a config and input folders to an output folder."""
