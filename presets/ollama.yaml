# Ollama: ollama serve
settings:
  api: ollama
  ready: /api/version
  # On loopback it answers 403 to any other host name.
  host_header: worker
# That 403 is its guard against DNS rebinding, so gpulb takes the guard over.
local_hosts_only: true
env:
  OLLAMA_HOST: "127.0.0.1:{port}"
  # The copies share one store, which each would prune as it starts. It also keeps the blobs that a pull replaces.
  OLLAMA_NOPRUNE: 1
  # Vulkan has its own list of devices, and would reach past the pin.
  OLLAMA_VULKAN: 0
