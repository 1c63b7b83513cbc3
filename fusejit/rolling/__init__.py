"""Python's loops, traced once into a nest and not once for each step."""
