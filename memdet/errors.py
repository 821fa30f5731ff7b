"""Errors that the command line prints as one message, with no traceback."""


class MemdetError(Exception):
    """A failure that the message fully explains."""

    exit_status = 1


class InputError(MemdetError, ValueError):
    """Bad arguments or files. The message says what is wrong, where, and what to do."""

    exit_status = 2


class ConfigError(InputError):
    """An unknown key, an impossible value, or a config that does not load."""


class DataError(InputError):
    """Labels or images that cannot be used as they are."""


class WeightsError(InputError):
    """Weights that are out of reach, damaged, or made for another model."""


class DoesNotFitError(MemdetError):
    """No memory setting makes the recipe fit the card."""
