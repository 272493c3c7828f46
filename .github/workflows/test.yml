name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.11.0", python: "3.12" }
          - { torch: "2.12.0", python: "3.13" }
          - { torch: "2.13.0", python: "3.11" }
          - { torch: "2.14.1", python: "3.11" }
    env:
      TORCHCERT_TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run
