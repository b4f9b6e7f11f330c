"""From one layout to another: a pure planner, and one executor for its plans."""
