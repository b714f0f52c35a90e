"""`xpos-hf serve`: an OpenAI-compatible HTTP server for one model on one machine."""
