/* Operators for ONNX Runtime on its plain struct, with the callbacks that return no status. */
#include <onnxruntime_c_api.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static const OrtApi *api;
static atomic_int arrivals;

static void must(OrtStatus *status) {
    if (status) abort();
}

static void *create(const OrtCustomOp *op, const OrtApi *table, const OrtKernelInfo *info) {
    float *term = malloc(sizeof *term);
    OrtStatus *absent = api->KernelInfoGetAttribute_float(info, "term", term);
    if (absent) *term = 1;
    api->ReleaseStatus(absent);
    return term;
}

static void add(void *term, OrtKernelContext *context) {
    const OrtValue *input;
    OrtValue *output;
    OrtTensorTypeAndShapeInfo *info;
    int64_t shape[8];
    size_t rank, count;
    float *x, *y;
    must(api->KernelContext_GetInput(context, 0, &input));
    must(api->GetTensorTypeAndShape(input, &info));
    must(api->GetDimensionsCount(info, &rank));
    must(api->GetDimensions(info, shape, rank));
    must(api->GetTensorShapeElementCount(info, &count));
    api->ReleaseTensorTypeAndShapeInfo(info);
    must(api->KernelContext_GetOutput(context, 0, shape, rank, &output));
    must(api->GetTensorMutableData((OrtValue *)input, (void **)&x));
    must(api->GetTensorMutableData(output, (void **)&y));
    for (size_t i = 0; i < count; i++) y[i] = x[i] + *(float *)term;
}

/* Sleeps until sixteen calls have begun. */
static void meet(void *term, OrtKernelContext *context) {
    for (arrivals++; arrivals < 16;) usleep(1000);
    add(term, context);
}

static void nap(void *term, OrtKernelContext *context) {
    usleep(100000);
    add(term, context);
}

static OrtCustomOp ops[3];
static const char *name(const OrtCustomOp *op) { return (const char *[]){"AddTerm", "Meet", "Nap"}[op - ops]; }
static const char *provider(const OrtCustomOp *op) { return NULL; }
static size_t one(const OrtCustomOp *op) { return 1; }
static ONNXTensorElementDataType f32(const OrtCustomOp *op, size_t port) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *op, size_t port) { return INPUT_OUTPUT_REQUIRED; }

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    void (*kernels[])(void *, OrtKernelContext *) = {add, meet, nap};
    OrtCustomOpDomain *domain;
    api = base->GetApi(8);
    must(api->CreateCustomOpDomain("plain", &domain));
    for (int i = 0; i < 3; i++) {
        ops[i] = (OrtCustomOp){8, create, name, provider, f32, one, f32, one, kernels[i], free, required, required};
        must(api->CustomOpDomain_Add(domain, &ops[i]));
    }
    return api->AddCustomOpDomain(options, domain);
}
