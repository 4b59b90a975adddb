name: Linux

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: .ci/run

  apple-registers:
    runs-on: ubuntu-24.04
    container: debian:trixie
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates g++ git python3-dev python3-venv
      - uses: actions/checkout@v7
      - run: scripts/apple-registers | tee -a "$GITHUB_STEP_SUMMARY"
