"""Optional dependencies."""

import importlib
from types import ModuleType


def require(package: str) -> ModuleType:
    """Imports the package of the extra with the same name, or says how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"this needs {package}: run `pip install {package}`, "
            f"or install gtd_jax with its [{package}] extra"
        ) from error
