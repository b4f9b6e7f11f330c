"""Everything that knows of processes: communicators, collectives, the check that ranks agree, and starting ranks."""
