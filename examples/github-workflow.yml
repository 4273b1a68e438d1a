# Copy this to .github/workflows/extraction-audit.yml, and change the paths.
name: Extraction audit

on:
  workflow_dispatch:
  pull_request:
    paths: ["model/**"]

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      # A hardened file holds secrets. In a public repository, fetch it from private storage instead.
      - uses: actions/checkout@v4
        with:
          lfs: true
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install cloneward, at the version that your requirements pin
        run: |
          pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
          pip install -r requirements.txt

      - name: Keep the thieves' backbones between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: backbones-${{ hashFiles('requirements.txt') }}

      # No defense stops a thief with real images, so the limit covers the other two. All four are reported.
      # model/baseline holds the result.json of the last release's audit. Leave it out the first time.
      - name: Audit
        run: >
          cloneward audit model/hardened.safetensors --data data/photos --pool data/other-photos
          --baseline model/baseline --fail-gain 15 --fail-for no-data --fail-for similar-data --out audit

      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('audit/summary.md') != '' }}
        run: cat audit/summary.md >> "$GITHUB_STEP_SUMMARY"

      # The rest of the folder holds working clones of your model, so it is not uploaded.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: extraction-audit
          path: |
            audit/report.html
            audit/result.json
            audit/junit.xml
