site_name: betahat
site_description: Regression and classification with R's answers, on data of any size
strict: true
use_directory_urls: false # so that pages open from the disk
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the reader's own fonts, so that nothing is fetched
  icon:
    logo: material/chart-scatter-plot
  favicon: assets/favicon.svg
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

extra:
  generator: false
  # The offline plugin fetches a script from the web, unless one here has "iframe-worker" in its address.
  polyfills: ["assets/search.js?replaces=iframe-worker"]

extra_css: [assets/manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            extensions: [docs/field_docstrings.py]
            filters: # all but the first leave out what only betahat's own layers use
              - "!^_"
              - "!^(of|merge|facts|summary|tidy_columns|group_(columns|grids)|.*_is_guess)$"
              - "!^(root|negatives|positives|sums|origin|mean|spread|(squared|absolute)_error)$"
              - "!^(repeat_results|as_evaluation|reserved|row_facts|mixture)$"
            heading_level: 3
            separate_signature: true
            line_length: 1000 # signatures wrap to the page's width
            show_if_no_docstring: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_labels: false
            show_attribute_values: false
            show_source: false

nav:
  - Home: index.md
  - Learn: [tutorial.md, which-model.md, gallery.md, coming-from.md]
  - Data: [formulas.md, files.md, scale.md, defaults.md]
  - Models: [regression.md, quantile.md, glm.md, fixed-effects.md, instruments.md, mixed.md, gam.md, classification.md, penalized.md, by-group.md, surveys.md]
  - Understand a fit: [standard-errors.md, inference.md, effects.md, explaining.md, checks.md]
  - Judge predictions: [metrics.md, choosing.md, simulation.md]
  - Share and deploy: [plots.md, tables.md, saving.md, sql.md, monitoring.md, cli.md, sklearn.md]
  - Reference:
      - reference/functions.md
      - reference/results.md
      - reference/plots.md
      - reference/estimators.md
  - Project: [accuracy-and-speed.md, architecture.md]
