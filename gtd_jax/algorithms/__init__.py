"""The equations, a short file per family. Nothing here knows of batching or environments."""
