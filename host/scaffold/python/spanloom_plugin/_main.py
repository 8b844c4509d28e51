"""The module in which componentize-py looks for the class of each exported interface."""

import importlib

from ._hooks import EXPORTED

importlib.import_module("plugin")
if not EXPORTED:
    raise TypeError("plugin.py exports nothing; put @plugin(NAME) above its class")
globals().update(EXPORTED)
