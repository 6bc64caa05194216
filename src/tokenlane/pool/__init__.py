"""Where work runs. This is the only scheduler, and it does not know what the work means."""
