# What Linux can only imitate: the tests, the self-test and real weights on macOS and Windows.
name: Platforms

on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: platforms-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # A Mac runner has a virtual Metal device, and so Apple's compiler. A Windows runner has no GPU.
        runner: [macos-15, windows-2022]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      SPILLWAY_HOME: ${{ github.workspace }}/target/home
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup default stable
      # The xtask crate needs Unix.
      - name: Build
        id: build
        run: cargo test --locked --workspace --exclude xtask --no-run
      # Each of these tells something of its own, so each runs even if another has failed.
      - name: Tests
        run: cargo test --locked --workspace --exclude xtask --no-fail-fast
      - name: Self-test
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: target/debug/spillway doctor --self-test
      - name: Granite against transformers, in one gigabyte
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: cargo test --locked --workspace --exclude xtask --test cli -- --ignored real_weights
      - name: Tests on Metal
        if: ${{ !cancelled() && steps.build.outcome == 'success' && runner.os == 'macOS' }}
        run: |
          cargo test --locked --workspace --exclude xtask --no-fail-fast \
            --test gpu --test engine --test failures -- --ignored --skip cuda --skip real_card --skip published
      - name: Granite on Metal
        if: ${{ !cancelled() && steps.build.outcome == 'success' && runner.os == 'macOS' }}
        run: |
          target/debug/spillway run granite --backend gpu --memory 2GB --max-tokens 20 --no-stdin \
            "What is the capital of France?" | grep Paris
      - name: Report
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: target/debug/spillway doctor --report | tee -a "$GITHUB_STEP_SUMMARY"
