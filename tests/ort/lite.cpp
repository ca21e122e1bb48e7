// Operators for ONNX Runtime on its "lite" header. With -DLINKED it imports OrtGetApiBase and `helper`.
#ifndef LINKED
#define ORT_API_MANUAL_INIT
#endif
#include <onnxruntime_lite_custom_op.h>

#include <stdexcept>

using Ort::Custom::CreateLiteCustomOp;
using Ort::Custom::Tensor;

#ifdef LINKED
extern "C" int helper();
#else
static int helper() { return 2; }
#endif

template <typename T> void twice(const Tensor<T> &x, Tensor<T> &y) {
    T *out = y.Allocate(x.Shape());
    for (int64_t i = 0; i < x.NumberOfElement(); i++) out[i] = x.Data()[i] * helper();
}

void shift(const Tensor<float> &x, std::optional<const Tensor<float> *> by, Tensor<float> &y) {
    float *out = y.Allocate(x.Shape());
    for (int64_t i = 0; i < x.NumberOfElement(); i++) out[i] = x.Data()[i] + (by ? (*by)->Data()[0] : 0);
}

void count(const Ort::Custom::Variadic &all, Tensor<int64_t> &y) { *y.Allocate({}) = all.Size(); }

struct Greet {
    Greet(const OrtApi *, const OrtKernelInfo *raw) {
        Ort::ConstKernelInfo info(raw);
        greeting = info.GetAttribute<std::string>("greeting");
        for (int64_t times : info.GetAttributes<int64_t>("marks")) marks.append(times, '!');
    }

    void Compute(const Tensor<std::string> &names, Tensor<std::string> &y) {
        std::vector<std::string> lines;
        for (auto &name : names.Data()) lines.push_back(greeting + name + marks);
        y.SetStringOutput(lines, names.Shape());
    }

    std::string greeting, marks;
};

struct Widen {
    Widen(const OrtApi *, const OrtKernelInfo *) {}

    Ort::Status Compute(const Tensor<float> &x, Tensor<float> &y) {
        if (x.Shape()[0] == 0) return Ort::Status("there are no rows", ORT_INVALID_ARGUMENT);
        float *out = y.Allocate({x.Shape()[0], 3});
        for (int64_t i = 0; i < 3 * x.Shape()[0]; i++) out[i] = x.Data()[i / 3];
        return Ort::Status(nullptr);
    }

    static Ort::Status InferOutputShape(Ort::ShapeInferContext &context) {
        return context.SetOutputShape(0, {context.GetInputShape(0)[0], Ort::ShapeInferContext::SymbolicInteger(int64_t{3})});
    }
};

void fail(const Tensor<int64_t> &how, Tensor<int64_t> &y) {
    switch (how.Data()[0]) {
    case 1: throw std::out_of_range("past the end");
    case 2: throw 42;
    case 3: Ort::Env(); break;
    case 4: Ort::ThrowOnError(Ort::GetApi().GetExecutionProviderApi("DML", 1, nullptr));
    }
    *y.Allocate({}) = std::uncaught_exceptions();
}

// Two or more inputs of one open type, and an output whose type only inference tells.
struct Sizes : Ort::CustomOpBase<Sizes, Sizes> {
    void *CreateKernel(const OrtApi &, const OrtKernelInfo *) const { return new Sizes; }
    const char *GetName() const { return "Sizes"; }
    size_t GetInputTypeCount() const { return 1; }
    size_t GetOutputTypeCount() const { return 1; }
    ONNXTensorElementDataType GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
    ONNXTensorElementDataType GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
    OrtCustomOpInputOutputCharacteristic GetInputCharacteristic(size_t) const { return INPUT_OUTPUT_VARIADIC; }
    int GetVariadicInputMinArity() const { return 2; }

    static OrtStatusPtr InferOutputShape(Ort::ShapeInferContext &context) {
        int64_t count = context.GetInputCount();
        return context.SetOutputShape(0, {Ort::ShapeInferContext::SymbolicInteger(count)}).release();
    }

    void Compute(OrtKernelContext *raw) {
        Ort::KernelContext context(raw);
        int64_t count = context.GetInputCount();
        float *out = context.GetOutput(0, {count}).GetTensorMutableData<float>();
        for (int64_t i = 0; i < count; i++) out[i] = context.GetInput(i).GetTensorTypeAndShapeInfo().GetElementCount();
    }
};

extern "C" OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
#ifndef LINKED
    Ort::InitApi(base->GetApi(ORT_API_VERSION));
#endif
    const char *cpu = "CPUExecutionProvider";
    static const OrtCustomOp *ops[] = {
        CreateLiteCustomOp("Twice", "CUDAExecutionProvider", twice<double>),
        CreateLiteCustomOp("Twice", cpu, twice<float>),
        CreateLiteCustomOp("Twice", cpu, twice<int32_t>),
        CreateLiteCustomOp("Shift", cpu, shift),
        CreateLiteCustomOp("Count", cpu, count),
        CreateLiteCustomOp<Greet>("Greet", cpu),
        CreateLiteCustomOp<Widen>("Widen", cpu),
        CreateLiteCustomOp("Fail", cpu, fail),
        new Sizes,
    };
    auto *domain = new Ort::CustomOpDomain("lite");
    for (const OrtCustomOp *op : ops) domain->Add(op);
    Ort::UnownedSessionOptions(options).Add(*domain);
    return nullptr;
}
