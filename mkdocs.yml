site_name: jaxopt_rbo
site_description: Optimisation with geometry in JAX
strict: true
exclude_docs: "*.py"
hooks: [docs/mathml.py]

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            # Griffe does not see that an Equinox module's fields are its arguments.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }

nav:
  - Start:
      - Getting started: index.md
      - choosing.md
      - migrating.md
  - The jobs:
      - minimize.md
      - least-squares.md
      - bilevel.md
      - networks.md
      - search.md
      - inference.md
  - In use:
      - calls.md
      - statuses.md
      - manifolds.md
      - bounds.md
      - optax.md
      - curvature.md
      - derivatives.md
      - sweeps.md
      - devices.md
      - matrices.md
  - Methods:
      - mathematics.md
      - bilevel-solvers.md
      - bilevel-batches.md
      - bilevel-parts.md
      - natural.md
      - homotopy.md
      - extending.md
  - Measurements:
      - timings.md
      - benchmarks.md
      - applications.md
      - experiments.md
  - api.md
