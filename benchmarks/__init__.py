"""Each benchmark times Meshwright beside a peer in the same run, and prints the ratio."""
