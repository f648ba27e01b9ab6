"""The store: a run's identity, folder, records and state."""
