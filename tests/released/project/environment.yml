dependencies:
  - python=3.10
  - tqdm
  - pip:
      - torch==2.5.1
      - markupsafe
