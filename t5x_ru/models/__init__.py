"""The networks, each with its frozen configuration. `families.py` lists them."""
