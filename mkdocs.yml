site_name: attnres-jax
site_description: Scaling-law studies of residual connections in JAX
site_dir: build/site
# With pages as files, the built site also opens from a disk.
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/docs/repository_links.py]

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]

# Only what a Git host renders too.
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - index.md
  - findings.md
  - Tutorials:
      - tutorials/first-study.md
      - tutorials/own-scheme.md
      - tutorials/from-a-budget.md
  - How-to guides:
      - guides/installing.md
      - guides/studies.md
      - guides/backbones.md
      - guides/tuning.md
      - guides/data.md
      - guides/resuming.md
      - guides/jobs.md
      - guides/sharding.md
      - guides/clusters.md
      - guides/gpu-node.md
      - guides/slurm.md
      - guides/tpus.md
      - guides/scores.md
      - guides/reports.md
      - guides/tables.md
      - guides/trained-models.md
      - guides/diagnostics.md
  - Explanations:
      - explanations/attnres.md
      - explanations/rivals.md
      - explanations/models.md
      - explanations/statistics.md
      - explanations/performance.md
      - explanations/architecture.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/schemes.md
      - reference/api.md
      - reference/formats.md
      - reference/limits.md
  - The project:
      - README: repository/README.md
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
