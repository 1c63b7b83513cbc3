"""Everything that a traced function reads or writes besides its arrays.

Nothing global is patched. Each of the user's functions runs as a copy whose globals, cells and defaults
hold stand-ins, and making a stand-in adds the guard that says when the trace is out of date.
"""
