"""Workers: the engine that runs programs, and the server around it."""

import eagerly_core  # noqa: F401  # This installs the import hook that finds the compiled modules of the engine.
