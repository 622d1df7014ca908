// Times llama.cpp's one-token product, for crates/cpu/examples/products.rs.
//
// Standard input has one matrix's bytes, and then a byte for each round. A round multiplies every
// copy of the matrix, as it is stored and again in each repacked form that ggml has for it, and
// prints the seconds that one product took in the fastest form.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

struct Shape {
    ggml_type type;
    int rows, columns, copies;
};

static ggml_context *new_context(int tensors) {
    return ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true});
}

// The products of all the copies, or null if this kind of buffer does not take the type.
static ggml_cgraph *products(ggml_backend_t backend, ggml_backend_buffer_type_t kind, Shape shape,
                             const std::vector<char> &bytes) {
    ggml_context *weights = new_context(shape.copies), *work = new_context(shape.copies + 1);
    ggml_tensor *input = ggml_new_tensor_1d(work, GGML_TYPE_F32, shape.columns);
    ggml_cgraph *graph = ggml_new_graph(work);
    for (int copy = 0; copy < shape.copies; copy++) {
        ggml_tensor *matrix = ggml_new_tensor_2d(weights, shape.type, shape.columns, shape.rows);
        ggml_build_forward_expand(graph, ggml_mul_mat(work, matrix, input));
    }
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(weights, kind);
    if (!ggml_backend_supports_op(backend, ggml_graph_node(graph, 0))) {
        ggml_backend_buffer_free(buffer);
        return nullptr;
    }
    for (int copy = 0; copy < shape.copies; copy++) {
        ggml_backend_tensor_set(ggml_graph_node(graph, copy)->src[0], bytes.data(), 0, bytes.size());
    }
    ggml_backend_alloc_ctx_tensors(work, backend);
    std::vector<float> floats(shape.columns);
    std::generate(floats.begin(), floats.end(), [] { return 2.0f * std::rand() / RAND_MAX - 1; });
    ggml_backend_tensor_set(input, floats.data(), 0, ggml_nbytes(input));
    return graph;
}

int main(int count, char **arguments) {
    if (count != 6) {
        std::fprintf(stderr, "usage: llama_products GGUF_TYPE ROWS COLUMNS COPIES THREADS\n");
        return 1;
    }
    const auto number = [&](int at) { return std::atoi(arguments[at]); };
    const Shape shape{ggml_type(number(1)), number(2), number(3), number(4)};
    std::vector<char> bytes(shape.rows * ggml_row_size(shape.type, shape.columns));
    if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) {
        std::fprintf(stderr, "llama_products: the matrix is cut short\n");
        return 1;
    }

    ggml_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, number(5));
    const auto extra_kinds = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
    std::vector<ggml_cgraph *> graphs{products(backend, ggml_backend_cpu_buffer_type(), shape, bytes)};
    for (auto kind = extra_kinds(ggml_backend_get_device(backend)); *kind; kind++) {
        if (ggml_cgraph *graph = products(backend, *kind, shape, bytes)) {
            graphs.push_back(graph);
        }
    }

    while (std::getchar() != EOF) {
        std::chrono::duration<double> fastest = std::chrono::hours(1);
        for (ggml_cgraph *graph : graphs) {
            const auto start = std::chrono::steady_clock::now();
            ggml_backend_graph_compute(backend, graph);
            fastest = std::min<decltype(fastest)>(fastest, std::chrono::steady_clock::now() - start);
        }
        std::printf("%.9f\n", fastest.count() / shape.copies);
        std::fflush(stdout);
    }
}
