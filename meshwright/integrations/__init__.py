"""What Meshwright knows of other libraries. The layers below reach them only through protocols."""
