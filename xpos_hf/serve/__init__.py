"""`xpos-hf serve`: OpenAI's protocol over one model, for one machine."""
