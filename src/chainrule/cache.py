"""Where compiled code is kept between commands."""

import os
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path


@cache
def compile_cache() -> Path:
    """Also tells torch, whose own choice is the temporary folder, which does not outlive a restart."""
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(user_cache_path("chainrule") / "compiled")
    if " " not in folder:  # torch does not quote it for the C++ compiler
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    return Path(folder)
