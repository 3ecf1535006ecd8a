# The tools that lock, pack and run. After a change here, run `invoke pins`.
channels: [conda-forge]
dependencies:
  - apptainer
  - libdeflate
  - micromamba
  - squashfs-tools>=4.7
  - zstd
