# The starter. Add your packages; the flavor decides which build of torch is taken.
name: starter
channels:
  - conda-forge
dependencies:
  - python=3.10
  - numpy
  - pip
  - pip:
      - torch
      - torchvision
      - torchaudio
