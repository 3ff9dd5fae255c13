name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command: ${{ fromJSON(github.event_name == 'schedule' && '[".ci/run", "make test-all"]' || '[".ci/run"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # pip cannot install from a shallow clone.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"  # The newest that PyTorch 2.1 runs on.
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq ccache g++-aarch64-linux-gnu gdb libgtest-dev qemu-user
      - run: ${{ matrix.command }}
