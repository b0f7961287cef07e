# The build reaches packages as this machine does, and adds no bridge to it.
services:
  keys:
    build:
      network: host
