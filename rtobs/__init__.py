"""Certified state estimators for microcontrollers."""

from pathlib import Path

# In a checkout, codegen/, hil/ and firmware_templates/ are this folder's siblings.
if not (Path(__file__).parent / "codegen").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
