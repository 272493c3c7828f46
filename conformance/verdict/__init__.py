"""The certificate, and the known failures that bear on it."""
