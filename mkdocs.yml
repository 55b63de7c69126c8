site_name: Counterpoise
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            merge_init_into_class: false
nav:
  - index.md
  - Tutorials:
      - one-decision.md
      - repeated-decisions.md
      - when-to-start.md
      - target-trials.md
  - How to:
      - how-to/records.md
      - how-to/state-the-study.md
      - how-to/read-a-model.md
      - how-to/censoring-and-survival.md
      - how-to/choose-a-model.md
      - how-to/other-designs.md
      - how-to/large-cohorts.md
      - how-to/from-r.md
  - Reference:
      - reference/formulas.md
      - reference/data.md
      - reference/command.md
      - reference/api.md
      - reference/methods.md
      - reference/diagnostics.md
      - reference/limits.md
  - validation.md
  - benchmarks.md
  - architecture.md
