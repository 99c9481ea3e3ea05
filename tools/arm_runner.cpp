// Runs one operator of the Compute Library or of Arm NN's reference back end, for tools/verify_runtimes.py.
//
//   c++ -std=c++17 -O1 arm_runner.cpp -larm_compute -larmnn -o arm_runner
//
// Each request on standard input is a line, and then the bytes of each input:
//   RUNTIME OPERATOR FACTOR WRAPS COUNT, and for each input and the result: TYPE SCALE ZERO_POINT RANK EXTENTS...
// A layer's inputs are x, its weights, its bias and the weights' scales. It has stride 1 and no padding.
// A scale of 0 means plain numbers. The reply is the bytes of the result.

#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <arm_compute/runtime/NEON/NEFunctions.h>
#include <arm_compute/runtime/Scheduler.h>
#include <arm_compute/runtime/Tensor.h>
#include <armnn/ArmNN.hpp>

struct Operand {
    std::string type;
    float scale;
    int zero_point;
    std::vector<unsigned> shape;
    std::vector<char> bytes;
};

struct Request {
    std::string runtime, op;
    float factor;
    bool wraps;
    std::vector<Operand> operands;  // The inputs, then the result.
};

bool is_layer(const Request &request) { return request.operands.size() == 5; }

std::vector<float> read_weight_scales(const Request &request) {
    const std::vector<char> &bytes = request.operands[3].bytes;
    std::vector<float> scales(bytes.size() / sizeof(float));
    std::memcpy(scales.data(), bytes.data(), bytes.size());
    return scales;
}

void run_acl(Request &request) {
    using namespace arm_compute;
    using enum_map = std::map<std::string, DataType>;
    const enum_map codes{{"uint8", DataType::QASYMM8}, {"int8", DataType::QASYMM8_SIGNED},
                         {"uint16", DataType::QASYMM16}, {"int16", DataType::QSYMM16}};
    const enum_map numbers{{"uint8", DataType::U8}, {"int16", DataType::S16},
                           {"int32", DataType::S32}, {"float32", DataType::F32}};
    std::vector<Tensor> tensors(request.operands.size());
    for (size_t n = 0; n < tensors.size(); ++n) {
        Operand &operand = request.operands[n];
        TensorShape shape(1);
        for (size_t axis = 0; axis < operand.shape.size(); ++axis) shape.set(axis, operand.shape.rbegin()[axis]);
        TensorInfo info(shape, 1, (operand.scale ? codes : numbers).at(operand.type));
        if (operand.scale) info.set_quantization_info(QuantizationInfo(operand.scale, operand.zero_point));
        if (is_layer(request) && n == 1 && request.operands[3].shape.size()) {
            info.set_data_type(DataType::QSYMM8_PER_CHANNEL);
            info.set_quantization_info(QuantizationInfo(read_weight_scales(request)));
        }
        if (is_layer(request) && request.op != "matmul") info.set_data_layout(DataLayout::NHWC);
        tensors[n].allocator()->init(info);
        tensors[n].allocator()->import_memory(operand.bytes.data());
    }
    Tensor *a = &tensors[0], *b = &tensors[1], *result = &tensors.back();
    auto overflow = request.wraps ? ConvertPolicy::WRAP : ConvertPolicy::SATURATE;
    auto rounding = request.factor == 1.f / 255 ? RoundingPolicy::TO_NEAREST_UP : RoundingPolicy::TO_ZERO;
    auto run = [](auto &&function, auto... arguments) {
        function.configure(arguments...);
        function.run();
    };
    Scheduler::get().set_num_threads(1);
    if (request.op == "conv2d") run(NEConvolutionLayer(), a, b, &tensors[2], result, PadStrideInfo());
    else if (request.op == "depthwise_conv2d") run(NEDepthwiseConvolutionLayer(), a, b, &tensors[2], result, PadStrideInfo());
    else if (request.op == "matmul") run(NEFullyConnectedLayer(), a, b, &tensors[2], result);
    else if (request.op == "multiply") run(NEPixelWiseMultiplication(), a, b, result, request.factor, overflow, rounding);
    else if (request.op == "add") run(NEArithmeticAddition(), a, b, result, overflow);
    else if (request.op == "subtract") run(NEArithmeticSubtraction(), a, b, result, overflow);
    else if (request.op == "dequantize") run(NEDequantizationLayer(), a, result);
    else run(NEQuantizationLayer(), a, result);
}

armnn::IConnectableLayer *add_armnn_layer(armnn::INetwork &network, const std::string &op) {
    using namespace armnn;
    auto configure = [](auto descriptor) {
        descriptor.m_StrideX = descriptor.m_StrideY = 1;
        descriptor.m_BiasEnabled = true;
        descriptor.m_DataLayout = DataLayout::NHWC;
        return descriptor;
    };
    if (op == "conv2d") return network.AddConvolution2dLayer(configure(Convolution2dDescriptor()));
    if (op == "depthwise_conv2d") return network.AddDepthwiseConvolution2dLayer(configure(DepthwiseConvolution2dDescriptor()));
    if (op == "dequantize") return network.AddDequantizeLayer();
    if (op == "multiply") return network.AddElementwiseBinaryLayer(BinaryOperation::Mul);
    if (op == "add") return network.AddElementwiseBinaryLayer(BinaryOperation::Add);
    if (op == "subtract") return network.AddElementwiseBinaryLayer(BinaryOperation::Sub);
    if (op != "matmul") return network.AddQuantizeLayer();
    FullyConnectedDescriptor descriptor;
    descriptor.m_BiasEnabled = descriptor.m_TransposeWeightMatrix = true;
    return network.AddFullyConnectedLayer(descriptor);
}

// The weights at index 1, or the bias at index 2, whose scales are those of the accumulators.
void add_armnn_constant(armnn::INetwork &network, armnn::IConnectableLayer &layer, Request &request, int index,
                        armnn::TensorInfo info) {
    std::vector<float> scales = read_weight_scales(request);
    if (index == 2) for (float &scale : scales) scale *= request.operands[0].scale;
    info.SetQuantizationScales(scales);
    if (request.operands[3].shape.size()) {
        info.SetQuantizationDim(index == 1 && request.op == "depthwise_conv2d" ? 3 : 0);
        if (index == 1) info.SetDataType(armnn::DataType::QSymmS8);
    }
    info.SetConstant();
    auto &source = network.AddConstantLayer({info, request.operands[index].bytes.data()})->GetOutputSlot(0);
    source.SetTensorInfo(info);
    source.Connect(layer.GetInputSlot(index));
}

void run_armnn(Request &request) {
    using namespace armnn;
    const std::map<std::string, DataType> types{{"uint8", DataType::QAsymmU8}, {"int8", DataType::QAsymmS8},
                                                {"int16", DataType::QSymmS16}, {"int32", DataType::Signed32},
                                                {"float32", DataType::Float32}};
    static IRuntimePtr runtime = IRuntime::Create(IRuntime::CreationOptions());
    INetworkPtr network = INetwork::Create();
    IConnectableLayer *layer = add_armnn_layer(*network, request.op);
    InputTensors inputs;
    OutputTensors outputs;
    for (Operand &operand : request.operands) {
        if (is_layer(request) && &operand == &request.operands[3]) continue;
        TensorInfo info(operand.shape.size(), operand.shape.data(), types.at(operand.type), operand.scale,
                        operand.zero_point);
        if (&operand == &request.operands.back()) {
            layer->GetOutputSlot(0).SetTensorInfo(info);
            layer->GetOutputSlot(0).Connect(network->AddOutputLayer(0)->GetInputSlot(0));
            outputs.emplace_back(0, Tensor(info, operand.bytes.data()));
        } else if (int index = &operand - request.operands.data(); is_layer(request) && index) {
            add_armnn_constant(*network, *layer, request, index, info);
        } else {
            IOutputSlot &source = network->AddInputLayer(inputs.size())->GetOutputSlot(0);
            source.SetTensorInfo(info);
            source.Connect(layer->GetInputSlot(inputs.size()));
            info.SetConstant();
            inputs.emplace_back(inputs.size(), ConstTensor(info, operand.bytes.data()));
        }
    }
    NetworkId id;
    runtime->LoadNetwork(id, Optimize(*network, {Compute::CpuRef}, runtime->GetDeviceSpec()));
    if (runtime->EnqueueWorkload(id, inputs, outputs) != Status::Success) throw std::runtime_error("Arm NN failed");
    runtime->UnloadNetwork(id);
}

int main() {
    Request request;
    for (size_t count; std::cin >> request.runtime >> request.op >> request.factor >> request.wraps >> count;) {
        request.operands.assign(count, {});
        for (Operand &operand : request.operands) {
            size_t rank;
            std::cin >> operand.type >> operand.scale >> operand.zero_point >> rank;
            size_t size = std::stoi(operand.type.substr(operand.type.find_first_of("138"))) / 8;
            operand.shape.resize(rank);
            for (unsigned &extent : operand.shape) std::cin >> extent, size *= extent;
            operand.bytes.resize(size);
        }
        std::cin.ignore();
        for (size_t n = 0; n + 1 < count; ++n)
            std::cin.read(request.operands[n].bytes.data(), request.operands[n].bytes.size());
        (request.runtime == "acl" ? run_acl : run_armnn)(request);
        std::cout.write(request.operands.back().bytes.data(), request.operands.back().bytes.size()).flush();
    }
}
