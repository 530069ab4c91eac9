# Builds the wheels and the sdist, and tests each on a real machine. It publishes nothing.
name: Wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install "cibuildwheel==3.*" abi3audit
      - name: Build from the sdist, which shows that it is complete
        run: cibuildwheel ./*.tar.gz
      - run: abi3audit --strict wheelhouse/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: wheelhouse/*.whl

  test:
    needs: wheel
    if: ${{ !cancelled() }} # One system's failed build must not hide the others' results.
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.x"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: wheel-${{ matrix.system }}
          path: dist
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install a software Vulkan device
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers
      - run: pip install "$(ls dist/*.whl)[test]"
      - run: qdiff devices --report | tee -a "$GITHUB_STEP_SUMMARY"
      - name: The README's digest
        run: pytest tests/numerics/test_digests.py -k readme
      - name: The README's digest on Metal
        if: runner.os == 'macOS' && !cancelled()
        run: |
          digest=$(qdiff run exact@metal -m demo:Q8_0 -p "What is Rust?" -n 20 --digest | tail -n 1)
          grep -F "\`$digest\`" README.md
      - name: The experiment
        if: ${{ !cancelled() }}
        run: qdiff
      - name: The tests
        if: ${{ !cancelled() }}
        run: CI='' pytest -n 2 # With CI set, a missing peer would fail and not skip.
