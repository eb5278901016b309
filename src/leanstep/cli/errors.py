"""Errors that the command shows without a traceback."""


class UsageError(Exception):
    """Something that the user can put right. The message says how."""
