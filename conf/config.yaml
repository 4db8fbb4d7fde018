# Defaults live in the typed schema, omni_batch/config/. This file only orders what is merged over them.
defaults:
  - cluster: local
  - job: chosen # registered from the file that `job=` names
  - _self_
