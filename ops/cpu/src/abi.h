// The library's C interface. A step is an array of Ops, each a run of 8-byte fields that backend.py fills in order.
#pragma once

#include <cstdint>

namespace asyncllm {

class ThreadPool;

enum class Dtype : int64_t { float32, bfloat16, float16 };

// Panels of 16 outputs, each [inputs][16], or as int8_format.h describes. The last is padded.
struct Matrix {
    void* panels;
    int64_t outputs, inputs;
};

// kv.h describes the layout.
struct Cache {
    void* data;
    int64_t layers, heads, head_size, block_size;
};

struct Pack {
    const char* source;  // need not be aligned
    int64_t first_row;
    Matrix matrix;
};

struct Embed {
    const int32_t *tokens, *drawn;
    Matrix table;
    double scale;
    float* out;
};

struct AddNorm {
    const float* x;  // may be null
    float* residual;
    const float* weight;
    const float* bias;  // null for an RMS norm
    int64_t width;
    double eps;
    float* out;
};

struct HeadNorm {
    float* qkv;
    int64_t width;
    const float* weight;
    int64_t heads, head_size;
    double eps;
};

struct Linear {
    const float* x;
    Matrix matrix;
    const float* bias;  // may be null
    float* out;
};

struct LinearInt8 {
    Linear linear;
    void* groups;   // scratch: an InputGroup for each 32 inputs of each row
    float* scales;  // scratch: [rows]
};

struct RopeWriteKv {
    const int32_t *positions, *slots;
    float* qkv;
    int64_t width;
    const float* rope;
    int64_t rotated;  // of a head's elements
    Cache cache;
    int64_t layer;
};

struct Attention {
    const int32_t *positions, *row_starts, *table_starts, *block_tables;
    const float* qkv;
    int64_t query_heads;
    Cache cache;
    int64_t layer;
    double scale, cap;
    int64_t window;
    float* out;
    float* scratch;  // sized by asyncllm_attention_scratch
    int64_t scratch_floats;
};

struct Activate {
    const float* x;
    int64_t width, gated;
    double linear, cubic;
    float* out;
};

struct SoftCap {
    float* logits;
    int64_t vocab;
    double cap;
};

struct KeepRows {
    const int32_t* indices;
    const float* x;
    int64_t width;
    float* out;
};

// One half of each slot's adapter, as the panels of a Matrix of that slot's own rank.
struct Adapters {
    const void* weights;
    const int32_t* ranks;
    int64_t slots, slot_elements, max_rank;
};

struct LoraShrink {
    const float* x;
    int64_t inputs;
    Adapters a;
    const int32_t* slots;
    double scale;
    float* out;
};

struct LoraLookup {
    const int32_t *tokens, *drawn;
    int64_t vocab;
    Adapters a;
    const int32_t* slots;
    float* out;
};

struct LoraExpand {
    const float* x;
    int64_t outputs;
    Adapters b;
    const int32_t* slots;
    int64_t offset, add, width;
    float* out;
};

struct LogSoftmax {
    float* logits;
    int64_t vocab;
};

struct DrawSettings {
    uint64_t seed;
    int32_t position, top_k;
    float temperature, top_p, min_p;
    int32_t unused;
};

struct Draw {
    float* logits;
    int64_t vocab;
    const char* settings;  // a DrawSettings for each row
    int32_t* out;
    uint32_t* scratch;  // [threads][vocab]
};

// Its rows are blocks.
struct CopyKv {
    Cache cache;
    const int32_t* blocks;
    char* chunk;
    int64_t to_chunk;
};

enum class Kind : int64_t {
    pack,
    embed,
    add_norm,
    linear,
    rope_write_kv,
    attention,
    activate,
    keep_rows,
    lora_shrink,
    lora_expand,
    log_softmax,
    draw,
    copy_kv,
    head_norm,
    soft_cap,
    lora_lookup,
    pack_int8,
    embed_int8,
    linear_int8,
};

struct Op {
    Kind kind;
    Dtype dtype;  // of the weights or KV
    int64_t over_logit_rows;
    union {
        Pack pack;
        Embed embed;
        AddNorm add_norm;
        Linear linear;
        LinearInt8 linear_int8;
        RopeWriteKv rope_write_kv;
        Attention attention;
        Activate activate;
        KeepRows keep_rows;
        LoraShrink lora_shrink;
        LoraExpand lora_expand;
        LogSoftmax log_softmax;
        Draw draw;
        CopyKv copy_kv;
        HeadNorm head_norm;
        SoftCap soft_cap;
        LoraLookup lora_lookup;
    };
};

// What an op runs over, and on.
struct Step {
    ThreadPool* pool;  // null for the calling thread alone
    int64_t rows, sequences;
};

// The ops, compiled for one instruction set.
struct Kernels {
    void (*run)(const Op& op, const Step& step);
    int64_t (*attention_scratch)(int64_t queries, int64_t context, int64_t head_size, int64_t threads);
};

#pragma GCC visibility push(default)
extern "C" {
// A digest of this file, by which a library that was built from other sources is refused.
const char* asyncllm_abi();
int64_t asyncllm_op_bytes();
// The name of the index'th best instruction set that this CPU has, or null past the last.
const char* asyncllm_isa(int64_t index);
int64_t asyncllm_attention_scratch(int64_t isa, int64_t queries, int64_t context, int64_t head_size, int64_t threads);
// Null if the threads can't be started. The caller of asyncllm_run counts as one of them.
ThreadPool* asyncllm_start_threads(int64_t threads);
void asyncllm_join_threads(ThreadPool* pool);
// A pool serves one call at a time. Unless `seconds` is null, each op's time is added to its entry.
void asyncllm_run(int64_t isa, ThreadPool* pool, const Op* ops, int64_t count, int64_t rows, int64_t sequences,
                  int64_t logit_rows, double* seconds);
}
#pragma GCC visibility pop

}  // namespace asyncllm
