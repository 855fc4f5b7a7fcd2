"""Learn how cells move through a single-cell time course."""

import importlib.metadata

import lazy_loader

__version__ = importlib.metadata.version(__name__)
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
