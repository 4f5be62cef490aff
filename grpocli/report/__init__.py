"""What a run shows: console, files, wandb and the HTML page."""
