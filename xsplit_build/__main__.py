"""`python -m xsplit_build`."""

import sys
from types import ModuleType

from . import ROOT

# A bare parent package, so that this checkout's tables import without xsplit's __init__ and torch.
sys.modules["xsplit"] = ModuleType("xsplit")
sys.modules["xsplit"].__path__ = [str(ROOT / "python" / "xsplit")]

from .cli import main  # noqa: E402

sys.exit(main())
