"""Apart from __init__, which stands above every layer."""

__version__ = "0.1.0"
