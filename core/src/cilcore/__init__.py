"""Class-incremental image classification: one loop, with methods composed in recipes."""

import lazy_loader

# The public names are those of __init__.pyi. Each is imported on first use, so that the command
# line and the plugins' registrations start without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
