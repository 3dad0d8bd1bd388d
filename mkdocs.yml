site_name: cilcore
strict: true
exclude_docs: "*.py"
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Data:
      - data.md
      - layouts.md
      - boxes.md
      - images.md
      - splits.md
      - public-data.md
  - Usage:
      - recipes.md
      - backbones.md
      - comparing.md
      - deploying.md
      - scaling.md
  - Methods and results:
      - our-methods.md
      - methods.md
      - baselines.md
      - results.md
      - speed.md
  - Development:
      - plugins.md
      - architecture.md
      - contributing.md
  - Reference:
      - reference.md
      - api.md
      - formats.md
