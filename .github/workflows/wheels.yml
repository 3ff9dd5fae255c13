name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
        env:
          # The wheel for 3.12 serves every later Python.
          CIBW_BUILD: cp310-manylinux* cp311-manylinux* cp312-manylinux*
          CIBW_CONFIG_SETTINGS: cmake.define.SMALT_CPU_ISAS='generic;avx2;avx512'
          CIBW_ARCHS: native
          CIBW_TEST_COMMAND: smalt devices
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl
