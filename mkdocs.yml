site_name: gtd_jax
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
  results/quick/
not_in_nav: results/gpu_check/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # nothing comes from the network
  features: [content.code.copy, navigation.sections]

plugins:
  - search
  - autorefs: {resolve_closest: true}  # a few names are in two namespaces
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            members_order: source
            filters: ["!^_", "!^tree_", "!^(choose|fitted|first_carry|at_start|recurrent_input|with_parts|has_parts)$"]

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

nav:
  - Overview: index.md
  - Introduction: introduction.md
  - Algorithms:
      - choosing.md
      - algorithms.md
      - own_rules.md
      - writing_algorithms.md
      - control.md
      - agent_loop.md
      - actor_critics.md
      - rollouts.md
      - networks.md
      - replay.md
      - memory.md
  - Problems:
      - problems.md
      - custom_problems.md
      - features.md
      - logs.md
      - streams.md
  - Experiments:
      - sweeps.md
      - continuing.md
      - statistics.md
      - plots.md
      - suites.md
      - ranking.md
      - exact.md
      - clusters.md
      - performance.md
  - Reference:
      - formats.md
      - reference/gtd.md
      - reference/agents.md
      - reference/deep.md
      - reference/exact.md
      - reference/features.md
      - reference/metrics.md
      - reference/networks.md
      - reference/plot.md
      - reference/policies.md
      - reference/problems.md
      - reference/stats.md
      - reference/traces.md
  - Results:
      - reproductions.md
      - Thesis: results/thesis/report.md
      - Boyan: results/boyan/report.md
      - Baird: results/baird/report.md
      - TDRC: results/tdrc/report.md
      - Collision: results/collision/report.md
      - Rooms: results/rooms/report.md
      - Leaderboard: results/leaderboard/report.md
      - The library's own rules: results/own_rules/report.md
      - Mountain Car: results/mountain_car/report.md
      - FrozenLake: results/frozen_lake/report.md
      - Critics: results/critics/report.md
      - Deep control: results/deep_control/report.md
      - Layer norms: results/layer_norm/report.md
      - Target period: results/target_period/report.md
      - Breakout: results/breakout/report.md
      - Memory: results/memory/report.md
      - Gradient PPO: results/gradient_ppo/report.md
      - Benchmark: results/benchmark/report.md
      - GPU compile: results/gpu_compile/report.md
  - Project:
      - architecture.md
      - compiler.md
      - changelog.md
