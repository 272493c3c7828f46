"""What is timed, one module a part. Each builder returns a `Contest`, and runs only in a worker."""
