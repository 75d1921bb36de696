"""Seeded transformers detectors in folders, and transformers' own answers for them."""

import re

import numpy as np
import torch
import transformers
from PIL import Image
from pycocotools import mask as coco_mask

from testkit.reference import calibrate

_FIT = {"size": {"shortest_edge": 160, "longest_edge": 250}}
_SQUARE = {"size": {"height": 192, "width": 192}}
_PADDED = {
    "size": {"max_height": 160, "max_width": 192},
    "do_pad": True,
    "pad_size": {"height": 160, "width": 192},
}
_RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [16, 32, 48, 64]}
_VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 16}
_QUERIES = {"num_queries": 30, "decoder_layers": 2}
_DETR = {**_QUERIES, "encoder_layers": 1, "backbone_config": {**_RESNET, "out_indices": [4]}}
_RT_DETR = {
    **_QUERIES,
    "encoder_in_channels": [32, 48, 64],
    "backbone_config": {**_RESNET, "model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]},
}
_WINDOWED = {**_VIT, "image_size": 192, "out_indices": [1, 2], "num_windows": 2}
_RF_DETR = {**_QUERIES, "backbone_config": {**_WINDOWED, "model_type": "rf_detr_dinov2"}}
_LW_VIT = {**_WINDOWED, "model_type": "lw_detr_vit", "num_windows": 4, "window_block_indices": [0]}

# Model class, its settings, processor class, its settings.
SMALL = {
    "detr": ("DetrForObjectDetection", _DETR, "Detr", _FIT),
    "detr_padded": ("DetrForObjectDetection", _DETR, "Detr", _PADDED),
    "conditional_detr": ("ConditionalDetrForObjectDetection", _DETR, "ConditionalDetr", _FIT),
    "dab_detr": ("DabDetrForObjectDetection", _DETR, "ConditionalDetr", _FIT),
    "deformable_detr": ("DeformableDetrForObjectDetection", _DETR, "DeformableDetr", _FIT),
    "table_transformer": ("TableTransformerForObjectDetection", _DETR, "Detr", _FIT),
    "yolos": ("YolosForObjectDetection", {**_VIT, "intermediate_size": 64}, "Yolos", _FIT),
    "rt_detr": ("RTDetrForObjectDetection", _RT_DETR, "RTDetr", _SQUARE),
    "rt_detr_v2": ("RTDetrV2ForObjectDetection", _RT_DETR, "RTDetr", _SQUARE),
    "d_fine": ("DFineForObjectDetection", _QUERIES, "RTDetr", _SQUARE),
    "deimv2": ("Deimv2ForObjectDetection", _QUERIES, "RTDetr", _SQUARE),
    "lw_detr": (
        "LwDetrForObjectDetection",
        {**_QUERIES, "backbone_config": _LW_VIT, "projector_scale_factors": [1.0]},
        "DeformableDetr",
        _SQUARE,
    ),
    "pp_doclayout_v3": ("PPDocLayoutV3ForObjectDetection", _QUERIES, "PPDocLayoutV3", _SQUARE),
    "rf_detr": ("RfDetrForObjectDetection", _RF_DETR, "RfDetr", _SQUARE),
    "rf_detr_seg": ("RfDetrForInstanceSegmentation", _RF_DETR, "RfDetr", _SQUARE),
}

_NARROW = {**_QUERIES, "encoder_hidden_dim": 32, "d_model": 32, "decoder_ffn_dim": 64}
_HGNET = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 16, 32, 48],
    "stage_mid_channels": [8] * 4,
    "stage_out_channels": [16, 32, 48, 64],
    "hidden_sizes": [16, 32, 48, 64],
    "stage_num_blocks": [1, 1, 2, 1],
    "stage_numb_of_layers": [2] * 4,
    "use_learnable_affine_block": True,
    "out_indices": [3, 4],
}
_DFINE_NANO = {
    **_NARROW,
    "backbone_config": _HGNET,
    "encoder_in_channels": [48, 64],
    "encoder_ffn_dim": 64,
    "feat_strides": [16, 32],
    "encode_proj_layers": [1],
    "depth_mult": 0.34,
    "decoder_in_channels": [32, 32],
    "num_feature_levels": 2,
    "decoder_n_points": [3, 6],
}
_RESNET_18 = {
    **_NARROW,
    "backbone_config": {**_RT_DETR["backbone_config"], "layer_type": "basic", "embedding_size": 16},
    "encoder_in_channels": [32, 48, 64],
    "hidden_expansion": 0.5,
    "decoder_in_channels": [32] * 3,
}
_RF_DETR_NANO = {
    **_RF_DETR,
    # Its position embeddings are for another size.
    "backbone_config": {**_RF_DETR["backbone_config"], "image_size": 128},
    "d_model": 64,
    "decoder_ffn_dim": 64,
    "intermediate_size": 64,
    "c2f_num_blocks": 1,
    "group_detr": 2,
}
# Wide enough for cells that are too near the edge to propose a box.
_OBLONG = {"size": {"height": 96, "width": 448}}

# One of each family in the zoo, laid out as its smallest member is.
TINY = {
    "d_fine": ("DFineForObjectDetection", _DFINE_NANO, "RTDetr", _SQUARE),
    "rt_detr_v2": ("RTDetrV2ForObjectDetection", _RESNET_18, "RTDetr", _OBLONG),
    "rf_detr": ("RfDetrForObjectDetection", _RF_DETR_NANO, "RfDetr", _SQUARE),
    "rf_detr_seg": ("RfDetrForInstanceSegmentation", _RF_DETR_NANO, "RfDetr", _SQUARE),
}


def changed(recipe, **settings):
    model_name, old, *processor = recipe
    return model_name, {**old, **settings}, *processor


def save_seeded(recipe, folder, photo, names=("bolt", "nut", "washer"), objects=None):
    """Write a model with healthy random weights and its processor, and return both.

    Without a number of `objects` to find in the photo, nearly every query finds one.
    """
    model_name, settings, processor_name, processing = recipe
    model_type = getattr(transformers, model_name)
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**processing)
    settings = {key: dict(v) if isinstance(v, dict) else v for key, v in settings.items()}
    model = model_type(model_type.config_class(**settings, id2label=dict(enumerate(names)))).eval()
    inputs = processor(Image.open(photo), return_tensors="pt")
    layout = calibrate.initial_layout(model)
    for key, tensor in model.state_dict().items():
        if not key.endswith(("weight", "bias", "running_mean", "running_var")):
            layout[key] = {"shape": list(tensor.shape), "values": tensor.flatten().tolist()}
    spreads = {"bbox|sampling_offsets|q_proj|query$": 0.3}
    calibrate.calibrate(model, layout, lambda: model(**inputs), spreads)
    if objects:
        _keep_only(objects, model, inputs)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def _keep_only(objects, model, inputs):
    """Lower the last classifier's biases until so many scores pass the default of 0.3."""
    shift = torch.tensor(0.3).logit() - model(**inputs).logits.flatten().topk(objects).values[-1]
    for name, bias in model.named_parameters():
        if re.search(r"\bclass_embed(\.\d+)?\.bias$", name):
            bias += shift


@torch.inference_mode()
def detections(model, processor, photo, min_score):
    image = Image.open(photo)
    outputs = model(**processor(image, return_tensors="pt").to(model.device))
    asked = {"threshold": min_score, "target_sizes": [image.size[::-1]]}
    (found,) = processor.post_process_object_detection(outputs, **asked)
    fields = (found[key].tolist() for key in ("labels", "scores", "boxes"))
    rows = [
        {"class_id": label, "score": score, "box": np.clip(box, 0, image.size * 2).tolist()}
        for label, score, box in zip(*fields, strict=True)
    ]
    if rows and "pred_masks" in outputs:
        (found,) = processor.post_process_instance_segmentation(
            outputs, **asked, return_binary_maps=True
        )
        if not found["segments_info"]:
            return [row | {"mask": None} for row in rows]
        masks = found["segmentation"].transpose(1, 2).contiguous().cpu().numpy()
        # An empty mask is left out there, so the rest are told by their scores.
        rles = coco_mask.encode(masks.T.view(np.uint8))
        by_score = {
            info["score"]: rle for info, rle in zip(found["segments_info"], rles, strict=True)
        }
        for row in rows:
            row["mask"] = by_score.get(round(row["score"], 6))
    return rows
