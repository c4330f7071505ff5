# Every key and its default stands in src/chainrule/config/. The files here hold what an option changes.
# Later entries win, so a data set or a model can bring the optimizer and trainer settings that suit it.
defaults:
  - _self_
  - trainer: default
  - optim: sgd
  - data: digits
  - model: mlp
  - optional recipe: ${data}-${model} # what suits this model on this data
  - cluster: none
  - search: grid
  - experiment: null
  - override hydra/launcher: stacked
  - override hydra/sweeper: stacked
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job:
    name: train
    chdir: false
  # chainrule names each run's folder and writes its .hydra files, so Hydra creates neither.
  run:
    dir: .
  sweep:
    dir: ${output_dir}
    subdir: .
  output_subdir: null
  help:
    app_name: chainrule train
    header: "usage: chainrule train [-m] [KEY=VALUE ...]"
    footer: "Hydra's own flags (--cfg job, --config-dir, ...): chainrule train --hydra-help"
    template: |
      ${hydra.help.header}

      Train one run, or with -m a sweep: chainrule train -m 'seed=range(8)' optim.lr=0.01,0.1

      == Groups (GROUP=OPTION) ==

      $APP_CONFIG_GROUPS
      == Keys (KEY=VALUE) ==

      $CONFIG
      ${hydra.help.footer}
