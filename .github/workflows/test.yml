name: test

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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # A fresh clone has nothing to reuse, and whole crates compile sooner and to faster tests.
      CARGO_INCREMENTAL: 0
      # torch's CUDA libraries take gigabytes, and the runner's disk is small.
      PIP_NO_CACHE_DIR: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Each release of clippy adds lints, and warnings are errors.
      - run: rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt && rustup default 1.95.0
      - run: scripts/test
