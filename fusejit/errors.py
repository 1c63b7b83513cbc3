"""The exceptions and warnings that fusejit raises."""


class TraceError(Exception):
    """The function does something that cannot be compiled or differentiated."""


class FallbackWarning(UserWarning):
    """The function ran as plain NumPy, or on another back end than the one asked for."""
