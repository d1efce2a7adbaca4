# `make docs` builds this. MkDocs refuses a config that lies directly among the pages.
site_name: jaxreplay
site_description: Functional experience replay for JAX, exact at every episode boundary.
docs_dir: ..
site_dir: ../../build/docs
exclude_docs: /site/
use_directory_urls: false  # so that the site opens from disk

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - Concepts: concepts.md
      - Algorithms: algorithms.md
      - Cookbook: cookbook.md
      - Migrating: migrating.md
  - Storing and reading:
      - The buffer: buffer.md
      - Priorities: priorities.md
      - Sequences: sequences.md
      - Goals: goals.md
      - Rollouts and returns: rollouts.md
      - Epochs: epochs.md
  - Getting data:
      - Environments: environments.md
      - Python loops: python_loops.md
      - Recipes for JAX environments: environment_recipes.md
      - Offline data: datasets.md
      - Recipes for datasets: dataset_recipes.md
      - Mixing buffers: mixing.md
  - Long runs:
      - GPUs and TPUs: accelerators.md
      - Hidden copies: copies.md
      - Checkpoints: checkpoints.md
      - Sharding: sharding.md
  - Reference:
      - API reference: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md

theme:
  name: material
  font: false  # nothing is fetched from the web
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.betterem  # leaves the stars in 2**31 alone
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [docstrings.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
