"""Device and precision; where files live; checkpoints, records and caches."""
