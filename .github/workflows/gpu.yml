name: gpu
# Not for pull requests: they would run a stranger's code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  gate:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install -c ci/constraints.txt torch
      - uses: ./ci
        with:
          impl: reference
          parts: named_optimizer functional replicate trainer
          options: --share-devices
