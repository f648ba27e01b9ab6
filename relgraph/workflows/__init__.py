"""Jobs that assemble the engine."""
