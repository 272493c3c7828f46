"""What is timed, one module a part. Each builder returns a `Lineup`, and runs only in a worker."""
