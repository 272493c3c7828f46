"""How values are compared: exactly or within a tolerance, whole or sharded, and how a difference is worded."""
