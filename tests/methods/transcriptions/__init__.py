"""Each method as its definition reads, in perturbations and stock PyTorch. Nothing here calls the product."""
