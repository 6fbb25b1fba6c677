"""CSV cells that a spreadsheet shows rather than runs."""


def as_text(value: object) -> object:
    """Text that starts like a formula gets a leading apostrophe. Numbers are left alone."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r") else value
