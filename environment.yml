# conda env create -f environment.yml, from the checkout. Then: conda activate probes; jupyter lab notebooks
# The libraries come from pip, because conda-forge's Captum is too old.
name: probes
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints.txt
      - -e .[notebooks]
