"""The forms in which a certificate is shown."""
