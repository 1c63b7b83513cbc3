"""Loop nests: statements over scalars and flat memory, held in one op of the graph."""
