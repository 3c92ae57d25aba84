"""AMD's side of gpu.driver, gpu.visible and gpu.kernels."""
