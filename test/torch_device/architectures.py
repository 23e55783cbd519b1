"""Tiny transformers models with random weights, each with a batch of inputs."""

import torch
import transformers

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | TOKENS | {"num_key_value_heads": 2}
TWO_HALVES = {"d_model": 32} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
PATCHES = {"image_size": 32, "patch_size": 8}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}


def text(length=10):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, -4:] = 0
    return {"input_ids": torch.randint(3, 96, (2, length)), "attention_mask": mask}


def answer():
    return {"decoder_input_ids": torch.randint(3, 96, (2, 4))}


def translation():
    return text() | answer()


def pictures(side=32):
    return {"pixel_values": torch.randn(2, 3, side, side)}


def large_pictures():
    return pictures(64)


# The class of the model, its settings, and what makes its inputs.
ARCHITECTURES = {
    "bert": ("BertForMaskedLM", ENCODER | TOKENS, text),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4}, text),
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}, text),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        translation,
    ),
    "bart": ("BartForConditionalGeneration", TWO_HALVES | TOKENS, translation),
    "whisper": (
        "WhisperForConditionalGeneration",
        TWO_HALVES | TOKENS | {"num_mel_bins": 8, "max_source_positions": 12, "decoder_start_token_id": 1}
        | {"suppress_tokens": None, "begin_suppress_tokens": None},
        lambda: {"input_features": torch.randn(2, 8, 24)} | answer(),
    ),
    "vit": ("ViTForImageClassification", ENCODER | PATCHES, pictures),
    "resnet": ("ResNetForImageClassification", STAGES, large_pictures),
    "detr": (
        "DetrForObjectDetection",
        TWO_HALVES | {"num_queries": 4}
        | {"backbone_config": transformers.ResNetConfig(**STAGES, out_features=["stage4"])},
        large_pictures,
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        ENCODER | {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "mask_time_prob": 0.0}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4},
        lambda: {"input_values": torch.randn(2, 300)},
    ),
    "dinov2": ("Dinov2ForImageClassification", ENCODER | {"image_size": 48, "patch_size": 8}, pictures),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
        pictures,
    ),
    "clip": (
        "CLIPModel",
        {"text_config": ENCODER | TOKENS, "vision_config": ENCODER | PATCHES, "projection_dim": 16},
        lambda: text() | pictures(),
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}, text),
    "vits": (
        "VitsModel",
        {"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 8}
        | {"spectrogram_bins": 8, "upsample_initial_channel": 16, "upsample_rates": [2, 2]}
        | {"upsample_kernel_sizes": [4, 4], "prior_encoder_num_flows": 1, "duration_predictor_num_flows": 2}
        | {"posterior_encoder_num_wavenet_layers": 1, "noise_scale": 0.0, "noise_scale_duration": 0.0},
        text,
    ),
    "deberta": (
        "DebertaV2ForMaskedLM",
        ENCODER | TOKENS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        text,
    ),
    "modernbert": ("ModernBertForMaskedLM", ENCODER | TOKENS | {"cls_token_id": 1, "sep_token_id": 2}, text),
    "longformer": ("LongformerForMaskedLM", ENCODER | TOKENS | {"attention_window": 4}, text),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 8, "sliding_window": 4}, text),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 8}, text),
    "llama4": (
        "Llama4ForCausalLM",
        DECODER | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
        text,
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        DECODER | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        text,
    ),
    "bloom": ("BloomForCausalLM", TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, text),
    "mamba": ("MambaForCausalLM", TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, text),
    "convnext": ("ConvNextForImageClassification", {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}, pictures),
    "mobilenet": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.25}, pictures),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "num_attention_heads": [1, 1, 2, 2]}
        | {"decoder_hidden_size": 8},
        large_pictures,
    ),
}  # fmt: skip


def make(name, **settings):
    """A model in evaluation mode, and its inputs."""
    class_name, own_settings, make_inputs = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**own_settings | settings)).eval(), make_inputs()


def prediction(output):
    return next(output[key] for key in ("logits", "logits_per_image", "waveform") if key in output)
