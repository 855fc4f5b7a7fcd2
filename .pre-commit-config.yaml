# The hooks use the tools of the `lint` dependency group, so they run the same versions as .ci/run.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: ruff check --fix, language: system, types_or: [python, pyi, jupyter] }
      - { id: format, name: ruff format, entry: ruff format, language: system, types_or: [python, pyi, jupyter] }
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^src/, pass_filenames: false }
      - { id: layers, name: import-linter, entry: lint-imports, language: system, files: ^src/, pass_filenames: false }
