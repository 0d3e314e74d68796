# From the repository's root: conda env create -f environment.yml
name: quant-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .[all,dev]
