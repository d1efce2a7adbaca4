"""The rules by which a full pool decides which items to keep. `rule.py` has their interface."""
