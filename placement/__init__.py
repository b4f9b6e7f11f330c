"""Which global indices each rank holds. Pure values: nothing here communicates or imports torch."""
