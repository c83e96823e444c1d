"""Errors that the command line shows as one short message, with no traceback."""


class FastcoreError(Exception):
    """A failure whose message says all that the user needs."""


class InputError(FastcoreError, ValueError):
    """A bad file, option or argument."""
