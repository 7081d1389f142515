"""The marker by which `wait_detection` recognizes a generated client."""


class DelegatingClient:
    """A class whose methods delegate through the runtime that it is given."""
