# This project lists no packages, so torchkiln locks what its README and its code need. Add any others here.
channels:
  - conda-forge
dependencies:
  - pip:
      - torch
