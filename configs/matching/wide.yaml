blocking:
  neighbours: 25
  partners: 5
  probes: 16
