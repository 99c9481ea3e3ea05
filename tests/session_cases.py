"""The real models that sessions are tested and timed on, and inputs for them."""

import numpy as np

import quantal as qt

TFLITE_MODELS = (
    "ad01_int8.tflite",
    "conv14.tflite",
    "deeplabv3_mnv2_dm05_pascal_quant.tflite",
    "ds_cnn_quantized.tflite",
    "kws_ref_model.tflite",
    "micro_speech_quantized.tflite",
    "mobilenet_v1_0.25_224_quant.tflite",
    "movenet_single_pose_lightning_ptq.tflite",
    "person_detect.tflite",
    "pretrainedResnet_quant.tflite",
    "ssd_mobilenet_v3_int8.tflite",
    "tf2_mobilenet_v2_1.0_224_ptq.tflite",
)
ONNX_MODELS = (
    "conv.int4_weights.qdq.onnx",
    "conv_qdq_external_ini.onnx",
    "micro_kws_m_static_qoperator.onnx",
    "yolox_nano_qdq.onnx",
    "yolox_nano_qoperator.onnx",
)


def generate_inputs(model, seed):
    """Noise over each input's range. Odd seeds repeat each value along the long axes, more like an image."""
    rng, inputs = np.random.default_rng(seed), []
    for spec in map(model.specs.get, model.inputs):
        if spec.dtype == "float32":
            array = rng.uniform(-1, 1, spec.shape).astype(np.float32) * np.float32(4 ** (seed % 5))
        else:
            array = rng.integers(
                np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, spec.shape, spec.dtype, endpoint=True
            )
        indices = (np.arange(extent) // (8 if seed % 2 and extent > 16 else 1) for extent in spec.shape)
        inputs.append(array[np.ix_(*indices)])
    return inputs


def get_codes(tensors):
    """The same mapping, with the codes of each QTensor."""
    return {name: x.codes if isinstance(x, qt.QTensor) else x for name, x in tensors.items()}
