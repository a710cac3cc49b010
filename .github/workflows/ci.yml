name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      # torch's CPU build spares the runner several gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The older releases and stacks. Compiled kernels fit only one CPU, so they are left out.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ds_gradfix/releases
            ~/.cache/ds_gradfix/libraries
          key: releases-${{ hashFiles('requirements-dev.txt', 'scripts/maintenance/ci.py') }}
      - run: .ci/run
