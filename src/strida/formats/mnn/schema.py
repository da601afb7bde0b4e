"""The tables and numbers of MNN's FlatBuffers schema, under MNN's own names."""

from enum import IntEnum


class Layout(IntEnum):
    """The tag on a tensor. NC4HW4 has NCHW's sizes: packing channels in fours only concerns MNN's memory."""

    NCHW = 0
    NHWC = 1
    NC4HW4 = 2


def numbered(text: str) -> dict[int, str]:
    """Reads an enum written as in C, where each name counts on from the last unless it has `=number`."""
    names, number = {}, 0
    for entry in text.split():
        name, _, restart = entry.partition("=")
        number = int(restart or number)
        names[number] = name
        number += 1
    return names


# Every operator has its name here, so that a message can name the ones that are not supported.
OP_TYPES = numbered("""
    AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat Const Convolution
    ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution DeconvolutionDepthwise Dequantize
    DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten Im2Col Gather GatherV2 Im2Seq InnerProduct
    Input Interp Log LRN LSTM MatMul MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding Permute Pooling
    Power PReLU PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedDepthwiseConv2D
    QuantizedLogistic RasterAndInterpolate QuantizedMaxPool Texture RasterDiff QuantizedReshape QuantizedSoftmax
    QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6 RequantizationRange Requantize Reshape Resize
    RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid Size Slice SliceTf Softmax SpaceToBatchND SpatialProduct Col2Im
    Segment Squeeze StridedSlice CastLike StringSplit StringToNumber TanH TfQuantizedConv2D Threshold Tile TopKV2
    Transpose UnaryOp Unpack Where Moments RNNSequenceGRU BatchMatMul Unsqueeze CosineSimilarity DepthToSpace
    SpaceToDepth ReverseSequence Pooling3D Convolution3D MatrixBandPart GatherND DetectionPostProcess UnravelIndex
    ScatterNd OneHot BroadcastTo Dilation2D Interp3D
    Raster=128 ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead TensorArrayWrite
    TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat LSTMBlockCell Reverse ROIAlign RandomNormal
    TensorArrayInsert TensorArrayErase EyeLike CumSum Det CumProd ScatterElements GatherElements Svd Histogram
    DynamicQuant Stft
    Plugin=256 Select ZerosLike Broastcast SetDiff1D ReluGrad Identity PoolGrad SoftmaxGrad Conv2DBackPropFilter
    TrainableParam BatchNorm ConvTranspose3D ZeroGrad
    Attention=299 FmhaV2 Fmhca SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE FusedLinear GatedRMSNorm
    IndexedLinear
    Extra=512 ConvInt8 Int8ToFloat DepthwiseConvInt8 FloatToInt8=517 EltwiseInt8
    While=600 If LayerNorm=603 GridSample
""")

BINARY_OPERATIONS = numbered("""
    ADD SUB MUL DIV POW=6 REALDIV MINIMUM MAXIMUM GREATER GREATER_EQUAL LESS FLOORDIV SquaredDifference EQUAL LESS_EQUAL
    FLOORMOD MOD=19 ATAN2 LOGICALOR NOTEQUAL BITWISE_AND BITWISE_OR BITWISE_XOR LOGICALXOR LEFTSHIFT RIGHTSHIFT MUL_SILU
""")

UNARY_OPERATIONS = numbered("""
    ABS NEG FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL LOG1P BNLL ACOSH SINH ASINH ATANH
    SIGN ROUND COSH ERF ERFC ERFINV EXPM1 SIGMOID TANH HARDSWISH GELU GELU_STANDARD SILU
""")

DATA_TYPES = numbered("FLOAT=1 DOUBLE INT32 UINT8 INT16 INT8 STRING INT64=9 BOOL QINT8 QUINT8 QINT32 BFLOAT16 HALF=19")

# The table that an operator's `main` holds, by the tag in `main_type`. Those that are never read are left out.
PARAMETER_TABLES = numbered("""
    ArgMax=2 Axis=4 BinaryOp=6 Blob CastParam Convolution2D Crop CropAndResize DetectionOutput=13 Eltwise ExpandDims
    Flatten=17 Input=21 Interp LRN LSTM MatMul Normalize=27 PackParam Permute Pool=31 PRelu PriorBox Proposal
    ReductionParam=50 Relu Relu6 Reshape=55 Resize RoiParameters Scale Selu Slice=61 SpaceBatch=63 SqueezeParam
    StridedSliceParam TensorConvertInfo TopKV2=68 UnaryOp=70 RNNParam=72 BatchMatMulParam QuantizedFloatParam
    DepthSpaceParam ReverseSequenceParam=77 Extra Pool3D ELU=81 DetectionPostProcessParam OneHotParam PadParam
    WhileParam IfParam RandomUniform LayerNorm TensorArray GridSample=91 LoopParam CumSum=94 AttentionParam=98
    StftParam ShapeParam=101
""")

# Each table's fields in slot order, as name:type=default. `_` is a slot that is never read, and [t] is a vector.
# A type is `str`, another table, or NumPy's code for a number.
TABLES = {
    "Net": "_ extraTensorDescribe:[TensorDescribe] extraInfo:ExtraInfo oplists:[Op] outputName:[str] _ sourceType:i1"
    " tensorName:[str] _ usage:i1 subgraphs:[SubGraphProto]",
    "Op": "inputIndexes:[i4] main_type:u1 main:union name:str outputIndexes:[i4] type:i4 defaultDimentionFormat:i1=1"
    " externalPath:str",
    "SubGraphProto": "name:str inputs:[i4] outputs:[i4] tensors:[str] nodes:[Op] extraTensorDescribe:[TensorDescribe]",
    "ExtraInfo": "buffer:[u1] _ version:str",
    "TensorDescribe": "blob:Blob index:i4 _ regions:[Region] quantInfo:TensorQuantInfo",
    "TensorQuantInfo": "scale:f4 zero:f4 min:f4=-128 max:f4=127 type:i4",
    "Region": "src:View dst:View size:[i4] origin:i4",
    "View": "offset:i4 stride:[i4]",
    "RegionCommand": "op:Op steps:[i4] size:[i4] indexes:[i4] view:[View] fuse:i4=-1 iterIndexes:[i4]",
    "StringVec": "data:[str]",
    "Attribute": "s:str i:i4 b:u1 key:str _ f:f4 tensor:Blob list:ListValue",
    "ListValue": "_ i:[i4]",
    "Convolution2DCommon": "padX:i4 padY:i4 kernelX:i4=1 kernelY:i4=1 strideX:i4=1 strideY:i4=1 dilateX:i4=1"
    " dilateY:i4=1 padMode:i1 group:i4=1 outputCount:i4 inputCount:i4 relu:u1 relu6:u1 pads:[i4] outPads:[i4]"
    " hasOutputShape:u1",
    "IDSTQuan": "buffer:[u1] alpha:[f4] type:i4 _ quantScale:f4 scaleIn:f4 scaleOut:f4 aMaxOrBits:i4 aMin:i4"
    " readType:i4 has_scaleInt:u1 shapeInt32:u1 weightSize:u4 index:[u4] alphaFp16:[f2] scaleStorage:i1",
    "ArgMax": "outMaxVal:i4 topK:i4 axis:i4",
    "AttentionParam": "kv_cache:u1=1 _ _ _ _ output_c4:u1 attnScale:f4",
    "Axis": "axis:i4",
    "BatchMatMulParam": "adjX:u1 adjY:u1",
    "BinaryOp": "opType:i4 _ activationType:i4",
    "Blob": "dims:[i4] dataFormat:i1 dataType:i4=1 uint8s:[u1] int8s:[i1] int32s:[i4] int64s:[i8] float32s:[f4] _"
    " external:[i8]",
    "CastParam": "_ dstT:i4",
    "Convolution2D": "common:Convolution2DCommon weight:[f4] bias:[f4] quanParameter:IDSTQuan"
    " symmetricQuan:QuantizedFloatParam _ external:[i8]",
    "Crop": "axis:i4=2 offset:[i4]",
    "CropAndResize": "extrapolationValue:f4 method:i1",
    "CumSum": "exclusive:u1 reverse:u1",
    "DepthSpaceParam": "blockSize:i4 mode:i1",
    "DetectionOutput": "classCount:i4 nmsThresholdold:f4 _ keepTopK:i4 confidenceThreshold:f4 _ _ _ _"
    " objectnessScore:f4=0.01",
    "DetectionPostProcessParam": "maxDetections:i4 maxClassesPerDetection:i4 detectionsPerClass:i4"
    " nmsScoreThreshold:f4 iouThreshold:f4 numClasses:i4 useRegularNMS:u1 centerSizeEncoding:[f4]",
    "ELU": "alpha:f4",
    "Eltwise": "type:i1 coeff:[f4]",
    "ExpandDims": "_ _ axis:i4",
    "Extra": "type:str engine:str _ attr:[Attribute]",
    "Flatten": "axis:i4 endAxis:i4",
    "GridSample": "mode:i1 paddingMode:i1 alignCorners:u1",
    "IfParam": "then_graph:str else_graph:str aliases_inputs:[StringVec] aliases_outputs:[StringVec]",
    "Input": "dims:[i4] dtype:i4=1 dformat:i1=2",
    "Interp": "widthScale:f4 heightScale:f4 outputWidth:i4 outputHeight:i4 resizeType:i4 alignCorners:u1"
    " halfPixelCenters:u1 widthOffset:f4 heightOffset:f4 cubicCoeffA:f4=-0.75 ctm:i1 depthScale:f4 outputDepth:i4"
    " depthOffset:f4",
    "LRN": "regionType:i4 localSize:i4 alpha:f4 beta:f4 bias:f4=1",
    "LSTM": "outputCount:i4",
    "LayerNorm": "axis:[i4] epsilon:f4 gamma:[f4] beta:[f4] group:i4=1 external:[i8] useRMSNorm:u1",
    "LoopParam": "tensorNumber:i4 outputIndexes:[i4] inputIndexes:[i4] extraTensorInfos:[TensorDescribe]"
    " parallel:u1=1 loopNumber:i4 commands:[RegionCommand] initCommand:[RegionCommand]",
    "MatMul": "_ transposeA:u1 transposeB:u1",
    "Normalize": "acrossSpatial:i4 _ eps:f4 scale:[f4]",
    "OneHotParam": "_ axis:i4=-1",
    "PRelu": "_ slope:[f4]",
    "PackParam": "_ axis:i4",
    "PadParam": "mode:i1",
    "Permute": "dims:[i4]",
    "Pool": "padX:i4 padY:i4 isGlobal:u1 kernelX:i4 kernelY:i4 strideX:i4 strideY:i4 type:i1 padType:i1 _"
    " ceilModel:u1=1 pads:[i4] countType:i1",
    "Pool3D": "strides:[i4] kernels:[i4] pads:[i4] type:i1 padType:i1 isGlobal:u1",
    "PriorBox": "minSizes:[f4] maxSizes:[f4] aspectRatios:[f4] variances:[f4] flip:u1 clip:u1 imageWidth:i4"
    " imageHeight:i4 stepWidth:i4 stepHeight:i4 offset:f4",
    "Proposal": "featStride:i4 baseSize:i4 preNmsTopN:i4 afterNmsTopN:i4 nmsThreshold:f4 minSize:i4 ratios:Blob"
    " scales:Blob",
    "QuantizedFloatParam": "weight:[i1] bias:[i4] scale:[f4] tensorScale:[f4] _ nbits:i4=8 zeroPoint:i1"
    " outputZeroPoint:i1 clampMin:i1=-128 clampMax:i1=127 _ outputDataType:i4=6 floatzeros:[f4]",
    "RNNParam": "numUnits:i4 isBidirectionalRNN:u1 linearBeforeReset:u1 keepAllOutputs:u1",
    "RandomUniform": "seed:i4 _ _ low:f4 high:f4=1",
    "ReductionParam": "operation:i1 dim:[i4] _ keepDims:u1",
    "Relu": "slope:f4",
    "Relu6": "minValue:f4 maxValue:f4=6",
    "Reshape": "dims:[i4] dimType:i1",
    "Resize": "xScale:f4 yScale:f4",
    "ReverseSequenceParam": "batchDim:i4 seqDim:i4",
    "RoiParameters": "pooledWidth:i4 pooledHeight:i4 spatialScale:f4 samplingRatio:i4=-1 aligned:u1 poolType:i1=1"
    " outputGrad:u1",
    "Scale": "_ scaleData:[f4] biasData:[f4] external:[i8]",
    "Selu": "scale:f4 alpha:f4",
    "ShapeParam": "hasStart:u1 start:i4 hasEnd:u1 end:i4",
    "Slice": "axis:i4 slicePoints:[i4] sourceType:i1",
    "SpaceBatch": "blockShape:Blob padding:Blob",
    "SqueezeParam": "squeezeDims:[i4]",
    "StftParam": "_ _ abs:u1=1",
    "StridedSliceParam": "_ _ beginMask:i4 endMask:i4 ellipsisMask:i4 newAxisMask:i4 shrinkAxisMask:i4 fromType:i4",
    "TensorArray": "dynamic_size:u1 _ element_shape:[i4] T:i4=1 axis:i4 keepdims:u1=1 new_axis:u1",
    "TensorConvertInfo": "_ dest:i1",
    "TopKV2": "_ _ largest:u1=1",
    "UnaryOp": "opType:i4",
    "WhileParam": "cond_graph:str body_graph:str aliases_inputs:[StringVec] aliases_outputs:[str]"
    " aliases_updates:[StringVec]",
}
