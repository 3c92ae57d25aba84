"""The settings of a call: what they are, and how flags, config files and Python give them."""
