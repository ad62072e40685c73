"""Using a finished run: opening it, generating text and scoring it."""
