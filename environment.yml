# memdet beside detectron2, for running detectron2's own lazy configs. The presets do not need this.
#   micromamba create -f environment.yml && micromamba activate memdet && pip install .
name: memdet
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10
  - torchvision>=0.25
  - pip
