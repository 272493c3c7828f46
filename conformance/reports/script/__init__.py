"""The reports of `torchcert run`. All but the runs' own output are made from `report.json` alone."""
