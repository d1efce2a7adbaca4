# `make docs` builds the site from this file. The file has its own folder, because MkDocs does not
# allow its configuration to be directly in the folder of pages.
site_name: jaxreplay
site_description: Functional experience replay for JAX, exact at every episode boundary.
docs_dir: ..
site_dir: ../../build/docs
exclude_docs: /site/
use_directory_urls: false  # so that links work when the site is opened from disk

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Concepts: concepts.md
      - Common mistakes: mistakes.md
      - Migrating: migrating.md
  - The buffer:
      - Adding and sampling: buffer.md
      - Priorities: priorities.md
      - Frame stacks: frames.md
      - Memory: memory.md
      - Resizing: resizing.md
      - Mixing buffers: mixing.md
      - Inspecting: inspecting.md
  - Training:
      - Sequences: sequences.md
      - Goals: goals.md
      - Rollouts and returns: rollouts.md
      - Rings: rings.md
      - Epochs: epochs.md
      - Pools: pools.md
      - Algorithms: algorithms.md
      - Flax NNX and Equinox: modules.md
  - Data:
      - Environments: environments.md
      - Offline data: datasets.md
      - Checkpoints: checkpoints.md
  - Hardware:
      - Devices: devices.md
      - Hidden copies: copies.md
      - Sharding: sharding.md
      - Buffers in RAM or on disk: host.md
      - Actors: actors.md
  - Reference:
      - API reference: api.md
      - Accepted input and limits: limits.md
      - Benchmarks: benchmarks.md
  - Contributing:
      - Architecture: architecture.md
      - Running the tests: testing.md
      - Checkpoint format: format.md

theme:
  name: material
  font: false  # so that the pages fetch nothing from the web
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.betterem  # so that the stars in 2**31 are not read as bold text
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
