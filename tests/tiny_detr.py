"""A small random DETR of Hugging Face Transformers, saved as on the hub."""

import torch
from transformers import DetrConfig, DetrForObjectDetection

LABELS = ('N/A', 'triangle', 'cat', 'Disc')


@torch.no_grad()
def save_tiny_detr(directory):
    torch.manual_seed(0)
    config = DetrConfig(
        backbone_config=dict(
            model_type='timm_backbone', backbone='resnet18', out_indices=[1, 2, 3, 4]
        ),
        id2label=dict(enumerate(LABELS)),
        d_model=32,
        num_queries=12,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=4,
        encoder_ffn_dim=24,
        decoder_ffn_dim=40,
    )
    model = DetrForObjectDetection(config).eval()
    # Equal norm layers and zero biases would hide a wrong key mapping.
    for name, value in model.state_dict().items():
        if value.ndim == 1:
            value.uniform_(*((-0.2, 0.2) if name.endswith(('bias', 'mean')) else (0.5, 1.0)))
        elif value.ndim > 1:
            value.normal_(0, value[0].numel() ** -0.5)
    model.save_pretrained(directory)
    return model
