"""What lets a command line or a script that was written for vLLM run here."""
