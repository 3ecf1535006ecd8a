# The tools that lock, pack and run. After a change here, run `invoke pins`.
channels: [conda-forge]
dependencies:
  - apptainer >=1.4
  - libdeflate
  # conda-forge's libfuse3 3.18 never answers a statx call that asks for a file's birth time.
  - libfuse >=3,<3.18
  - micromamba
  - squashfs-tools >=4.7
  - squashfuse >=0.6
  - zstd
