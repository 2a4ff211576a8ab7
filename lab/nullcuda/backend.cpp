// The entry point for GGML_BACKEND_PATH. It hands out the engine's own CUDA backend, invents the router's choices,
// and stops the CPU backend from computing: beside cards that compute nothing, no result means anything.
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-cuda.h"
#include "ggml-impl.h"
#include "nullcuda.h"

namespace {

// The engine's own functions.
ggml_backend_device_i cuda_device;
ggml_backend_device_i cpu_device;
ggml_backend_i cuda_stream;

// The host reads the router's choices back, to upload experts or to sort tokens by expert.
std::map<const void *, ggml_tensor> choices;  // those that may be read now, by address
int64_t n_experts;

// Expert 0 gets every token, which is the worst case for scratch memory. The others are distinct and random.
void invent_choices(char *target, const ggml_tensor &ids) {
    static std::minstd_rand random;
    std::vector<int32_t> experts(n_experts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int64_t token = 0; token < ids.ne[1]; token++) {
        for (int64_t i = 1; i < ids.ne[0]; i++) {
            std::swap(experts[i], experts[i + random() % (n_experts - i)]);
        }
        memcpy(target + token * ids.nb[1], experts.data(), ids.ne[0] * sizeof(int32_t));
    }
}

void note_routers(const ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (node->op == GGML_OP_MUL_MAT_ID) {
            choices[node->src[2]->data] = *node->src[2];
        }
        if (strstr(node->name, "ffn_moe_logits") == node->name) {
            n_experts = node->ne[0];
        }
    }
}

ggml_status cuda_compute(ggml_backend_t backend, ggml_cgraph *graph) {
    note_routers(graph);
    const ggml_status status = cuda_stream.graph_compute(backend, graph);
    choices.clear();
    return status;
}

ggml_status cpu_compute(ggml_backend_t, ggml_cgraph *graph) {
    note_routers(graph);
    choices.clear();
    return GGML_STATUS_SUCCESS;
}

void cuda_read(ggml_backend_t backend, const ggml_tensor *tensor, void *host, size_t offset, size_t size) {
    if (tensor->type == GGML_TYPE_I32) {
        choices[tensor->data] = tensor->op == GGML_OP_RESHAPE ? *tensor->src[0] : *tensor;
    }
    cuda_stream.get_tensor_async(backend, tensor, host, offset, size);
    choices.clear();
}

ggml_backend_t cuda_open(ggml_backend_dev_t device, const char *params) {
    ggml_backend_t backend = cuda_device.init_backend(device, params);
    cuda_stream = backend->iface;
    backend->iface.graph_compute = cuda_compute;
    backend->iface.get_tensor_async = cuda_read;
    return backend;
}

ggml_backend_t cpu_open(ggml_backend_dev_t device, const char *params) {
    ggml_backend_t backend = cpu_device.init_backend(device, params);
    backend->iface.graph_compute = cpu_compute;
    return backend;
}

}  // namespace

void nullcuda_invent(void *host, const void *device, size_t size) {
    constexpr size_t most_cleared = 2 << 20;  // a larger target is left alone, so that it costs no RAM
    const auto found = choices.find(device);
    if (found != choices.end() && ggml_nbytes(&found->second) == size && found->second.ne[0] <= n_experts) {
        invent_choices(static_cast<char *>(host), found->second);
    } else if (size <= most_cleared) {
        memset(host, 0, size);
    }
}

extern "C" ggml_backend_reg_t ggml_backend_init() {
    ggml_backend_reg_t cuda = ggml_backend_cuda_reg();
    if (cpu_device.init_backend) {  // called before
        return cuda;
    }
    ggml_backend_dev_t cpu = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
    cpu_device = cpu->iface;
    cpu->iface.init_backend = cpu_open;
    for (size_t i = 0; i < ggml_backend_reg_dev_count(cuda); i++) {
        ggml_backend_dev_t card = ggml_backend_reg_dev_get(cuda, i);
        cuda_device = card->iface;
        card->iface.init_backend = cuda_open;
    }
    return cuda;
}
