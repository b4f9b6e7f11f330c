"""From one layout to another: a pure planner, one executor, and the communicators that it runs on."""
