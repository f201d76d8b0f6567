site_name: tensorflow_lite_py
site_description: Row-sparse gradients and TensorFlow's other training pieces, for JAX
site_dir: out/site
use_directory_urls: false # so that the pages open from a folder, with no server
exclude_docs: "*.py*"
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false # "a, b: ..." describes two
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            extensions: [docs/docstrings.py]
            filters: ["!^_", "!^tree_", "^__call__$"]
            group_by_category: false
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Getting started: index.md
  - Speed up a model:
      - flax.md
      - keras.md
      - row-sparse.md
  - raw-ids.md
  - Save and serve:
      - eager-checkpoints.md
      - serving.md
      - quantized.md
      - retrieval.md
  - Scale up:
      - row-store.md
      - distribution.md
  - Handle sparse gradients:
      - sparse-gradients.md
      - optimizers.md
      - recommender.md
  - Leave TensorFlow:
      - migration.md
      - eager.md
      - replicas.md
      - differences.md
  - Other pieces:
      - sampling.md
      - metrics.md
      - clipping.md
      - pooling.md
  - Reference:
      - Overview: reference.md
      - reference/tfl.md
      - reference/eager.md
      - reference/optimizers.md
      - reference/metrics.md
      - reference/sampling.md
      - reference/losses.md
      - reference/distribute.md
      - performance.md
  - Internals:
      - kernels.md
      - architecture.md
