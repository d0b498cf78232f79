from lesion.core.patching import patched

__all__ = ["patched"]
