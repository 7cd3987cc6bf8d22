"""The probes' results, sooner. Each is tested against its plain twin one folder up."""
