"""Runs clauses on an implementation.

From the top: `certification.py` is one `certify` run. It hands the clauses to `jobs.py`, where each job has a
`ClauseRunner`. That sends each case through `trial_runner.py` to workers, which run `execution.py`.
"""
