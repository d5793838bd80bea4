"""Recognising the stock observers, ours and torch.ao's alike, without importing torch.ao."""

_STOCK_PACKAGES = ("fxquant.", "torch.ao.")


def stock_name(kind: type) -> str | None:
    """The class's name if it is one of ours or of torch.ao's, whose names mean the same."""
    return kind.__name__ if kind.__module__.startswith(_STOCK_PACKAGES) else None


def is_a(value: object, name: str) -> bool:
    """`isinstance` for the stock class of that name."""
    return any(stock_name(kind) == name for kind in type(value).__mro__)
