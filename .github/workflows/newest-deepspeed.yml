name: Newest DeepSpeed

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  measure:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # torch's CPU build spares the runner several gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the newest DeepSpeed, with its dependencies
        id: install
        run: |
          scripts/setup
          .venv/bin/python -m pip install --upgrade --no-build-isolation deepspeed
          release=$(.venv/bin/python -c 'from importlib.metadata import version; print(version("deepspeed").partition("+")[0])')
          echo "RELEASE=$release" >> "$GITHUB_ENV"
      - name: Measure it, and list it if nothing fails
        run: .venv/bin/python scripts/matrix.py "$RELEASE" --redo all
      - name: Run the tests that depend on the release
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: scripts/test -m any_release
      - name: Collect the results as a patch for git apply
        if: ${{ !cancelled() }}
        run: |
          git add --all
          git diff --cached > "$RUNNER_TEMP/newest-deepspeed.patch"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: newest-deepspeed
          path: ${{ runner.temp }}/newest-deepspeed.patch
