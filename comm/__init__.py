"""Holds everything that knows of processes: starting ranks, sending between them, and reporting their faults."""
