"""Workers: the engine that runs programs, and the server around it."""
