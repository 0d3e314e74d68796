# Copy to .github/workflows/. To make the baseline, run the command below with `--out benchmarks/baseline.json`
# and no `--baseline`, and commit that file. Speed is compared only on the processor that made it.
name: Quantization benchmarks

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  bench:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Compare with the baseline
        run: >-
          ./run workbench bench HuggingFaceTB/SmolLM2-135M,HuggingFaceTB/SmolLM2-360M
          --recipe int8 --recipe int4-gptq --target xnnpack --context 1024 --prefill 128
          --baseline benchmarks/baseline.json --out out/bench.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: bench
          path: out/bench*.json
