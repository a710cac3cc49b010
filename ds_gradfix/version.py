"""The version has its own module so that every layer can import it, which none can do with __init__."""

__version__ = "0.2.0"
