"""The part `replicate`. A case runs under plain DDP and then under the implementation, and the two are compared.

`cases.py` has the fields of a case, `operations/` what is done to its model, and `judge.py` what is compared.
"""
