"""The stages that do not train. Each is a function from a config and input folders to an output folder."""
