"""Certified state estimators for microcontrollers.

model = rtobs.Model.load("pendulum.toml")
design = rtobs.design(model)
x = rtobs.Runtime(design).step(u, y)
"""

from pathlib import Path

import lazy_loader

# In a checkout, codegen/, hil/ and firmware_templates/ are this folder's siblings.
if not (Path(__file__).parent / "codegen").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# The public names are listed in __init__.pyi, and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
