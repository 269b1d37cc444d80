"""Every error that xsplit raises, and the warning it gives."""


class XsplitError(Exception):
    """Base of every xsplit error."""


class ArgumentError(XsplitError, ValueError):
    """An argument or environment variable has a value that cannot be honoured."""


class ArgumentTypeError(XsplitError, TypeError):
    """An argument has the wrong type or dtype."""


class CapacityError(ArgumentError):
    """A call is larger than its plan declared."""


class BackendError(XsplitError, RuntimeError):
    """A backend cannot serve the call, or its driver failed."""


class FallbackWarning(UserWarning):
    """A GPU call is served by a slower backend than it could be."""


class StalePlanWarning(UserWarning):
    """A stored plan was tuned anew, since this release runs it otherwise than it records."""
