name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - name: Cache the published data between runs
        uses: actions/cache@v5
        with:
          path: ${{ runner.temp }}/data
          key: data-${{ hashFiles('src/cellsde/datasets/registry.txt') }}
      - name: Install the CPU build of torch
        run: python3.14 -m venv .venv && .venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
      # The command is read from the README, so that the two can't drift apart.
      - name: Run the README's test command
        env:
          CELLSDE_DATA: ${{ runner.temp }}/data
        run: |
          command=$(grep -m 1 '^python3.14 -m venv .*pytest' README.md)
          bash -euxo pipefail -c "$command"
