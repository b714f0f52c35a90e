"""What the workflows share: output folders, loading, the terminal and plots."""
