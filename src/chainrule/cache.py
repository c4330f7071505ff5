"""Where compiled code is kept between commands."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def compile_cache() -> Path:
    """Also tells torch, whose own choice is the temporary folder, which does not outlive a restart."""
    return Path(
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(user_cache_path("chainrule") / "compiled"))
    )
