# Under Podman's own parent, all containers together get the CPU share of one process of a busy machine.
x-share: &share
  cgroup_parent: /

services:
  keys:
    <<: *share
    build:
      # The build reaches packages as this machine does, and adds no bridge to it.
      network: host
  postgres: *share
  slurm: *share
  setup: *share
  api-server: *share
  scheduler: *share
  dag-processor: *share
  triggerer: *share
