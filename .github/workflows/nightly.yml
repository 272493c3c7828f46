name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  long:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        environment: [coverage, deep, faults, implementations]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python ci/run_tox.py -e ${{ matrix.environment }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: report-${{ matrix.environment }}
          path: torchcert-report
