"""The one exception that bad input raises."""


class BridgelensError(Exception):
    """A fault in what the user gave. The message names the cause and the fix."""
