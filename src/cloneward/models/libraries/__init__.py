"""Networks that transformers, timm or torchvision build."""
