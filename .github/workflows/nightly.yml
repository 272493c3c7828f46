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
        environment: [coverage, deep, faults, simulated, implementations, loops, models, scripts]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python ci/run_tox.py -e ${{ matrix.environment }}
      - uses: actions/upload-artifact@v6
        if: failure()
        with:
          name: report-${{ matrix.environment }}
          path: |
            torchcert-report
            device-results
