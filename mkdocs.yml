site_name: popsparse_py
site_dir: build/docs
use_directory_urls: false  # so that the site opens from the file system
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - quickstart.md
  - attention.md
  - topk.md
  - flex.md
  - transformers.md
  - pruning.md
  - deployment.md
  - onnx.md
  - interop.md
  - ipu.md
  - cuda.md
  - benchmarks.md
  - formats.md
  - development.md
  - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            filters: ["!^_", "!^(extra_repr|named_modules)$"]
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
