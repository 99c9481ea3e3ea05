"""The parts of TFLite's schema that Quantal reads: types, operators, and the fields of each table."""

from __future__ import annotations

from enum import IntEnum
from typing import Any


def _enumerate_names(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


def _define_slots(table: str, names: str) -> Any:
    """The schema numbers a table's fields in order from 0. A union takes two slots: its type, then its value."""
    return IntEnum(table, names, start=0)


MODEL = _define_slots(
    "Model", "version codes subgraphs description buffers old_metadata metadata signatures groups external_buffers"
)
SUBGRAPH = _define_slots("SubGraph", "tensors inputs outputs operators")
TENSOR = _define_slots(
    "Tensor", "shape type buffer name quantization is_variable sparsity signature has_rank variants external_buffer"
)
BUFFER = _define_slots("Buffer", "data offset size")
EXTERNAL_BUFFER = _define_slots("ExternalBuffer", "id group offset length packing")
METADATA = _define_slots("Metadata", "name buffer")
QUANTIZATION = _define_slots("QuantizationParameters", "min max scale zero_point details_type details dimension")
BLOCKWISE = _define_slots("BlockwiseQuantization", "scales zero_points block_size block_shape")
SPARSITY = _define_slots("SparsityParameters", "traversal_order block_map dimensions")
DIMENSION = _define_slots("DimensionMetadata", "is_sparse size segments_type segments indices_type indices")
OPERATOR_CODE = _define_slots("OperatorCode", "deprecated_code custom_code version code")
OPERATOR = _define_slots(
    "Operator",
    "code_index inputs outputs options_type options custom_options custom_format mutating_inputs intermediates "
    "large_offset large_size options_2_type options_2",
)

DTYPES = _enumerate_names("""
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant uint32
    uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
""")
QUANTIZATION_SCHEMES = {1: "CustomQuantization", 2: "BlockwiseQuantization", 3: "MultiAxisQuantization"}
SPARSE_INDEX_DTYPES = {1: "<i4", 2: "<u2", 3: "u1"}
OPERATORS = _enumerate_names("""
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG
    STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
""")

# Enumeration -> (its `struct` code, the attribute value of each member).
ENUMERATIONS: dict[str, tuple[str, dict[int, Any]]] = {
    "Type": ("b", DTYPES),
    "Padding": ("b", _enumerate_names("same valid")),
    "Activation": ("b", _enumerate_names("none relu relu_n1_to_1 relu6 tanh sign_bit") | {0: None}),
    "WeightsFormat": ("b", _enumerate_names("default shuffled_4x16_int8")),
    "Projection": ("b", _enumerate_names("unknown sparse dense")),
    "LstmKernel": ("b", _enumerate_names("full basic")),
    "Combiner": ("b", _enumerate_names("sum mean sqrtn")),
    "MirrorMode": ("b", _enumerate_names("reflect symmetric")),
    "Direction": ("I", _enumerate_names("eq ne ge gt le lt")),
    "Comparison": ("I", _enumerate_names("notype float float_total_order signed unsigned")),
    "RngAlgorithm": ("b", _enumerate_names("default philox threefry")),
    "Reduction": ("i", _enumerate_names("unsupported add mul minimum maximum all any")),
}

_ACTIVATION, _ASYMMETRIC = "activation:Activation", "asymmetric_quantize_inputs:?"
_STRIDES, _DILATIONS = "padding:Padding stride.2:i stride.1:i", "dilation.2:i=1 dilation.1:i=1"
_LSTM, _BIAS_TYPE = f"{_ACTIVATION} cell_clip:f proj_clip:f", "quantized_bias_type:Type"
_RESIZE = "align_corners:? half_pixel_centers:?"

# Operators -> (the index of their options table in the union, its fields in slot order).
# A field is `name:type` or `name:type=default`, and `-` is a slot that is not read. A type is a `struct` code, such a
# code in brackets for a vector, an enumeration, `text`, or `flex` for a flexbuffer map. Fields `name.0`, `name.1` and
# `name.2` are the depth, height and width in one tuple.
OPTIONS = {
    "CONV_2D": (1, f"{_STRIDES} {_ACTIVATION} {_DILATIONS} {_BIAS_TYPE}"),
    "DEPTHWISE_CONV_2D": (2, f"{_STRIDES} depth_multiplier:i {_ACTIVATION} {_DILATIONS}"),
    "CONCAT_EMBEDDINGS": (3, "num_channels:i num_columns_per_channel:[i] embedding_dim_per_channel:[i]"),
    "LSH_PROJECTION": (4, "type:Projection"),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": (5, f"{_STRIDES} window.2:i window.1:i {_ACTIVATION}"),
    "SVDF": (6, f"rank:i {_ACTIVATION} {_ASYMMETRIC}"),
    "RNN": (7, f"{_ACTIVATION} {_ASYMMETRIC}"),
    "FULLY_CONNECTED": (
        8,
        f"{_ACTIVATION} weights_format:WeightsFormat keepdims:? {_ASYMMETRIC} {_BIAS_TYPE} quant_spec:flex",
    ),
    "SOFTMAX": (9, "beta:f"),
    "CONCATENATION": (10, f"axis:i {_ACTIVATION}"),
    "ADD": (11, f"{_ACTIVATION} pot_scale_int16:?=1"),
    "L2_NORMALIZATION": (12, _ACTIVATION),
    "LOCAL_RESPONSE_NORMALIZATION": (13, "radius:i bias:f alpha:f beta:f"),
    "LSTM": (14, f"{_LSTM} kernel_type:LstmKernel {_ASYMMETRIC}"),
    "RESIZE_BILINEAR": (15, f"- - {_RESIZE}"),
    "CALL": (16, "subgraph_index:I"),
    "RESHAPE": (17, "new_shape:[i]"),
    "SKIP_GRAM": (18, "ngram_size:i max_skip_size:i include_all_ngrams:?"),
    "SPACE_TO_DEPTH": (19, "block_size:i"),
    "EMBEDDING_LOOKUP_SPARSE": (20, "combiner:Combiner"),
    "MUL": (21, _ACTIVATION),
    "GATHER": (23, "axis:i batch_dims:i"),
    "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": (27, "keepdims:?"),
    "SUB": (28, f"{_ACTIVATION} pot_scale_int16:?=1"),
    "DIV": (29, _ACTIVATION),
    "SQUEEZE": (30, "axes:[i]"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (31, f"time_major:? {_ACTIVATION} {_ASYMMETRIC}"),
    "STRIDED_SLICE": (32, "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"),
    "SPLIT": (35, "num_splits:i"),
    "CAST": (37, "in_data_type:Type out_data_type:Type"),
    "ARG_MAX": (40, "output_type:Type"),
    "TRANSPOSE_CONV": (49, f"{_STRIDES} {_ACTIVATION} {_BIAS_TYPE}"),
    "SPARSE_TO_DENSE": (50, "validate_indices:?"),
    "SHAPE": (55, "out_type:Type"),
    "ARG_MIN": (57, "output_type:Type"),
    "FAKE_QUANT": (58, "min:f max:f num_bits:i narrow_range:?"),
    "PACK": (59, "values_count:i axis:i"),
    "ONE_HOT": (61, "axis:i"),
    "UNPACK": (64, "num:i axis:i"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (69, f"{_LSTM} merge_outputs:? time_major:?=1 {_ASYMMETRIC}"),
    "BIDIRECTIONAL_SEQUENCE_RNN": (70, f"time_major:? {_ACTIVATION} merge_outputs:? {_ASYMMETRIC}"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (71, f"{_LSTM} time_major:? {_ASYMMETRIC} diagonal_recurrent_tensors:?"),
    "RESIZE_NEAREST_NEIGHBOR": (74, _RESIZE),
    "LEAKY_RELU": (75, "alpha:f"),
    "MIRROR_PAD": (77, "mode:MirrorMode"),
    "SPLIT_V": (79, "num_splits:i"),
    "UNIQUE": (80, "idx_out_type:Type=2"),
    "REVERSE_SEQUENCE": (87, "seq_dim:i batch_dim:i"),
    "IF": (92, "then_subgraph_index:i else_subgraph_index:i"),
    "WHILE": (93, "cond_subgraph_index:i body_subgraph_index:i"),
    "DEPTH_TO_SPACE": (94, "block_size:i"),
    "BATCH_MATMUL": (101, f"transpose_a:? transpose_b:? {_ASYMMETRIC}"),
    "CUMSUM": (102, "exclusive:? reverse:?"),
    "CALL_ONCE": (103, "init_subgraph_index:i"),
    "CONV_3D CONV_3D_TRANSPOSE": (
        106,
        f"padding:Padding stride.0:i stride.2:i stride.1:i {_ACTIVATION} dilation.0:i=1 {_DILATIONS}",
    ),
    "HASHTABLE": (107, "table_id:i key_dtype:Type value_dtype:Type"),
    "VAR_HANDLE": (111, "container:text shared_name:text"),
    "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL": (114, "seed:q seed2:q"),
    "BUCKETIZE": (115, "boundaries:[f]"),
    "GELU": (116, "approximate:?"),
}
# The same for the second union.
OPTIONS_2 = {
    "STABLEHLO_CONCATENATE": (1, "axis:q"),
    "STABLEHLO_BROADCAST_IN_DIM": (2, "broadcast_dimensions:[q]"),
    "STABLEHLO_SLICE": (3, "start_indices:[q] limit_indices:[q] strides:[q]"),
    "STABLEHLO_CONVOLUTION": (
        4,
        "window_strides:[q] window_padding:[q] lhs_dilation:[q] rhs_dilation:[q] window_reversal:[?] "
        "input_batch_dimension:q input_feature_dimension:q input_spatial_dimensions:[q] "
        "kernel_input_feature_dimension:q kernel_output_feature_dimension:q kernel_spatial_dimensions:[q] "
        "output_batch_dimension:q output_feature_dimension:q output_spatial_dimensions:[q] "
        "feature_group_count:q batch_group_count:q precision_config:[I]",
    ),
    "STABLEHLO_CUSTOM_CALL": (
        5,
        "call_target_name:text has_side_effect:? backend_config:text api_version:i called_computations:[i] "
        "custom_attributes:flex",
    ),
    "STABLEHLO_REDUCE": (6, "dimensions:[q] body_subgraph_index:i"),
    "STABLEHLO_SCATTER": (
        7,
        "indices_are_sorted:? update_window_dims:[q] inserted_window_dims:[q] scatter_dims_to_operand_dims:[q] "
        "index_vector_dim:q unique_indices:? update_computation_subgraph_index:i",
    ),
    "STABLEHLO_COMPARE": (8, "comparison_direction:Direction compare_type:Comparison"),
    "STABLEHLO_DYNAMIC_SLICE": (9, "slice_sizes:[q]"),
    "STABLEHLO_PAD": (10, "edge_padding_low:[q] edge_padding_high:[q] interior_padding:[q]"),
    "STABLEHLO_IOTA": (11, "iota_dimension:q"),
    "STABLEHLO_DOT_GENERAL": (
        12,
        "lhs_batching_dimensions:[q] rhs_batching_dimensions:[q] lhs_contracting_dimensions:[q] "
        "rhs_contracting_dimensions:[q] precision_config:[I]",
    ),
    "STABLEHLO_REDUCE_WINDOW": (
        13,
        "window_dimensions:[q] window_strides:[q] base_dilations:[q] window_dilations:[q] window_padding:[q] "
        "body_subgraph_index:i",
    ),
    "STABLEHLO_SORT": (14, "axis:q is_stable:? comparator_subgraph_index:i"),
    "STABLEHLO_WHILE": (15, "cond_subgraph_index:i body_subgraph_index:i"),
    "STABLEHLO_GATHER": (
        16,
        "offset_dims:[q] collapsed_slice_dims:[q] start_index_map:[q] index_vector_dim:q slice_sizes:[q] "
        "indices_are_sorted:?",
    ),
    "STABLEHLO_TRANSPOSE": (17, "perm:[q]"),
    "STABLEHLO_RNG_BIT_GENERATOR": (19, "algorithm:RngAlgorithm"),
    "REDUCE_WINDOW": (20, "reduce_function:Reduction"),
    "STABLEHLO_COMPOSITE": (21, "name:text decomposition_subgraph_index:i composite_attributes:flex - version:i"),
    "STABLEHLO_CASE": (23, "branch_subgraph_indices:[i]"),
}
