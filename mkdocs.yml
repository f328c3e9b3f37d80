site_name: eagerly
site_dir: build/site
use_directory_urls: false # Links then work when the site is opened as files.

nav:
  - Home: index.md # README.md
  - Tutorial: tutorial.md
  - Coming from TensorFlow: tensorflow.md
  - Clusters and coordination:
      - Clusters: clusters.md
      - Coordination: coordination.md
      - Transactions and expiring keys: keys.md
      - Work queues: queues.md
      - Preemption: preemption.md
      - Recipes: recipes.md
      - Testing: testing.md
      - Injecting faults: faults.md
      - Launching jobs: launching.md
      - Frameworks: frameworks.md
  - Computing:
      - Running PyTorch models: torch.md
      - Serving TensorFlow clients: tensorflow-clients.md
      - Tensors: tensors.md
      - Ops: ops.md
      - Functions: functions.md
      - Gradients: gradients.md
      - Training: training.md
      - Devices: devices.md
      - Scheduling: scheduling.md
      - Checkpoints: checkpoints.md
  - Operating:
      - Failures: failures.md
      - Security: security.md
      - Deploying: deploying.md
      - Backups and upgrades: backups.md
      - Monitoring: monitoring.md
      - Troubleshooting: troubleshooting.md
  - Performance: performance.md
  - Glossary: glossary.md
  - Architecture: architecture.md
  # docs_site/reference_pages.py appends the API and command line references.

not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs_site/repository_pages.py
  - docs_site/reference_pages.py

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, server, coordination, core]
          options:
            extensions: [docs_site/runtime_members.py]
            preload_modules: [eagerly_core, eagerly_coordination, eagerly_server]
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_", "^__(call|array_namespace_info|array_api_version)__$"]
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
