// The library's C interface. A model's step is an array of Ops, which one call of asyncllm_run executes in order.
//
// This file is the only declaration of an op's layout: abi.py reads it, so that Python can fill the structs by field
// name. Keep the declarations plain. A field must be a pointer, an int64_t, a double, or an enum or struct from here.
//
// To add an op, declare its struct, list it in ASYNCLLM_OPS, and write its kernel.
#pragma once

#include <cstdint>

namespace asyncllm {

class ThreadPool;

enum class Dtype : int64_t { float32, bfloat16, float16 };

// The names are those of ops/formats/, which describes the layouts.
enum class Format : int64_t { plain, int8, packed };

enum class Codes : int64_t { integer, nl4, fp4, fp8 };

enum class FactorType : int64_t { none, float32, bfloat16, float16, e4m3, e8m0, int8, uint8, uint4 };

struct Factor {
    FactorType type;
    int64_t first_bit, span;
};

// What the words of a packed matrix mean. See encoding.py and packed.py in ops/formats/.
struct Encoding {
    Codes codes;
    int64_t code_bits, zero, factor_words;
    int64_t group_inputs;  // how many activations are rounded together
    Factor scale, block_scale, zero_point, minimum, block_minimum;
};

enum class Scoring : int64_t { softmax, sigmoid };

enum class GateFunction : int64_t { softplus, sigmoid, silu };

// Which of a step's row counts an op runs over: a row for each token, the logit rows, or those that are not pooled.
enum class RowCount : int64_t { all, logit, head };

// A weight matrix, stored as panels of 16 outputs. The last panel is padded.
struct Matrix {
    void* panels;
    Format format;
    int64_t outputs, inputs;
    Encoding encoding;           // only for the packed format
    const int32_t* input_order;  // likewise, and may be null
};

// Plain KV has the type of the weights. The others are 8-bit codes with scales.
enum class KvFormat : int64_t { plain, int8, fp8 };

// The paged KV cache. kv.h and scaled_kv.h describe the layouts.
struct Cache {
    void* data;
    KvFormat format;
    int64_t layers, heads, head_size, block_size;
    int64_t block_stride;  // in elements. It is more than a block needs if other shapes of KV share the memory
};

// One layer's recurrent states in a step. See `StatePool` in ops/operands.py, and `StateTables` in ops/batch.py.
struct States {
    float* data;
    int64_t block_stride, page_floats, offset;
    const int32_t *row_starts, *sources, *targets, *copies, *block_tables;
};

// The A or the B matrix of each LoRA slot. A slot holds the panels of a plain Matrix of that adapter's own rank.
struct Adapters {
    const void* weights;
    const int32_t* ranks;
    int64_t slots, slot_elements, max_rank;
};

// Converts rows of a checkpoint's weights to the matrix's format. The op's row count is the number of those rows.
struct Pack {
    const char* source;  // need not be aligned
    int64_t first_row;
    Matrix matrix;
};

// The same for rows that are quantized already.
struct Repack {
    const char* source;
    int64_t row_bytes, block_bytes, first_row;
    const int32_t *inverted, *moves;
    int64_t move_count;
    Matrix matrix;
};

struct Embed {
    const int32_t *tokens, *sampled;  // the token ~i stands for sampled[i]
    Matrix table;
    double scale;
    float* out;
};

struct Linear {
    const float* x;
    Matrix matrix;
    const float* bias;  // may be null
    float* out;
    int64_t out_width, first_column;  // the product may fill only some of the columns of `out`
    // Scratch for a format that also quantizes `x`, and null for any other: the quantized rows, and a scale for each.
    void* quantized_x;
    float* row_scales;
};

// A row for each of each row's `top_k` choices, multiplied by the matrix that it names.
struct GroupedLinear {
    const float* x;
    int64_t choices_per_x;  // how many consecutive choices read the same row of x
    Matrix matrix;          // the first of the stack. The others' weights, input orders and biases follow its own
    int64_t matrices, matrix_bytes;
    const float* bias;       // may be null
    const int32_t* choices;  // null to choose every matrix in turn
    int64_t top_k;
    float* out;
    int64_t out_width, first_column;
    int32_t* sorted;  // scratch, an entry for each choice
    // Scratch for one tile on each thread, which has room for these many rows and outputs.
    int64_t tile_rows, tile_outputs;
    float *tile_x, *tile_out, *tile_row_scales;
    void* tile_quantized_x;
    int64_t quantized_row_bytes;
};

// `Router` in ops/operands.py says what the settings mean.
struct Route {
    const float* logits;
    int64_t experts, top_k;
    Scoring scoring;
    int64_t normalize;
    double epsilon, scale;
    const float *expert_scales, *choice_bias;  // either may be null
    int64_t groups, top_groups;
    int32_t* choices;
    float* weights;
};

struct AddChoices {
    const float *x, *weights;
    int64_t top_k, width, add;
    float* out;
};

struct ChoiceSlots {
    const int32_t *slots, *choices;  // `choices` is as in GroupedLinear
    int64_t top_k, matrices;
    int32_t* out;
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
    int64_t width, first_column;
    const float* weight;
    int64_t heads, head_size;
    double eps;
};

struct AddScale {
    const float* x;  // may be null
    int64_t width;
    double scale;
    float* out;
};

struct ScaleByPosition {
    const int32_t* positions;
    float* x;
    int64_t width, columns;
    const float* scales;
};

struct Gate {
    float* x;
    int64_t width;
    const float* gates;
    int64_t gates_width, first_column, gate_count;
    GateFunction function;
};

struct GatherColumns {
    const float* x;
    int64_t width;
    const int32_t* columns;
    int64_t count;
    float* out;
    int64_t out_width, first_column;
};

struct Rotate {
    const int32_t* positions;
    float* x;
    int64_t width, head_size;
    const float* rope;
    int64_t rotated;
};

struct RopeWriteKv {
    const int32_t *positions, *slots;
    float* qkv;
    int64_t width;
    const float* rope;
    int64_t rotated;  // how many of a head's elements are rotated
    Cache cache;
    int64_t layer;
};

struct Attention {
    const int32_t *positions, *row_starts, *table_starts, *block_tables;
    const int32_t* lengths;  // of each row's sequence if attention is bidirectional, and otherwise null
    const float* qkv;
    int64_t width, query_heads;
    Cache cache;
    int64_t layer;
    double scale, cap;
    int64_t window;
    const float* sinks;  // may be null
    int64_t latent;      // the size of a value in latent attention, and otherwise 0
    float* out;
    float* scratch;  // sized by asyncllm_attention_scratch
    int64_t scratch_floats;
};

// `Convolution` and `DeltaRule` in ops/operands.py say what these two compute.
struct ShortConv {
    const float* x;
    int64_t width;
    const float *weights, *bias;  // `bias` may be null
    int64_t taps, channels, gated;
    States states;
    float* out;
};

struct GatedDelta {
    float* qkv;
    const float* gates;
    int64_t gates_width, key_heads, value_heads, key_size, value_size;
    const float *rates, *time_bias;
    States states;
    float* scratch;  // for each row: every head's strength, and then every head's decay
    float* out;
};

struct Activate {
    const float* x;
    int64_t width, gated;
    double linear, cubic;  // the activation is x * sigmoid(linear * x + cubic * x^3)
    double limit, up_offset;
    int64_t is_erf;  // it is GELU in its exact form instead
    float* out;
};

struct SoftCap {
    float* logits;
    int64_t vocab;
    double cap;
};

struct GatherRows {
    const int32_t* indices;
    const float* x;
    int64_t width;
    float* out;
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
    const int32_t *tokens, *sampled;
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

struct Sample {
    float* logits;
    int64_t vocab;
    const char* settings;  // sampling.h's SampleSettings, for each row
    int32_t* out;
    uint32_t* scratch;  // [threads][vocab]
};

// Copies between the cache and a chunk. The op's row count is the number of blocks.
struct CopyKv {
    Cache cache;
    const int32_t* blocks;
    char* chunk;
    int64_t row_bytes;  // of one token's keys in one layer of the chunk
    int64_t to_chunk;
};

// Each op's struct and name. Its kernel is `template <class T> void name(const Struct&, const Step&)`, where T is the
// type of the weights and of plain KV.
#define ASYNCLLM_OPS(OP)                   \
    OP(Pack, pack)                         \
    OP(Repack, repack)                     \
    OP(Embed, embed)                       \
    OP(Linear, linear)                     \
    OP(GroupedLinear, grouped_linear)      \
    OP(Route, route)                       \
    OP(AddChoices, add_choices)            \
    OP(ChoiceSlots, choice_slots)          \
    OP(AddNorm, add_norm)                  \
    OP(HeadNorm, head_norm)                \
    OP(AddScale, add_scale)                \
    OP(ScaleByPosition, scale_by_position) \
    OP(Gate, gate)                         \
    OP(GatherColumns, gather_columns)      \
    OP(Rotate, rotate)                     \
    OP(RopeWriteKv, rope_write_kv)         \
    OP(Attention, attention)               \
    OP(ShortConv, short_conv)              \
    OP(GatedDelta, gated_delta)            \
    OP(Activate, activate)                 \
    OP(SoftCap, soft_cap)                  \
    OP(GatherRows, gather_rows)            \
    OP(LoraShrink, lora_shrink)            \
    OP(LoraLookup, lora_lookup)            \
    OP(LoraExpand, lora_expand)            \
    OP(LogSoftmax, log_softmax)            \
    OP(Sample, sample)                     \
    OP(CopyKv, copy_kv)

#define ASYNCLLM_KIND(Struct, name) name,
enum class Kind : int64_t { ASYNCLLM_OPS(ASYNCLLM_KIND) };

struct OpHeader {
    Kind kind;
    Dtype dtype;  // the type of the weights and of plain KV
    RowCount row_count;
    int64_t row_factor;  // the op runs over this many times that count, as when each row has several experts
};

#define ASYNCLLM_MEMBER(Struct, name) Struct name;
struct Op {
    OpHeader header;
    union {
        ASYNCLLM_OPS(ASYNCLLM_MEMBER)
    };
};

struct Step;
using LinearKernel = void(const Linear&, const Step&);
using AttentionKernel = void(const Attention&, const Step&);

// The entry points of byte_kernels.cpp.
struct ByteKernels {
    LinearKernel *linear_int8, *linear_packed;
    AttentionKernel* scaled_attention;
};

// What a kernel learns only when it runs: its threads, this step's counts, and what suits this CPU.
struct Step {
    ThreadPool* pool;  // null to run on the calling thread alone
    int64_t rows, sequences;
    const ByteKernels* byte_kernels;
    int64_t weight_streams;  // 1 or 2: from how many runs of weights at once a core reads fastest
};

// The entry points of kernels.cpp, which is compiled once for each instruction set.
struct Kernels {
    void (*run)(const Op& op, const Step& step);
    int64_t (*attention_scratch)(int64_t queries, int64_t context, int64_t head_size, int64_t threads);
};

#pragma GCC visibility push(default)
extern "C" {
// The digest of the sources and flags that this library was built from. build.cmake computes it.
const char* asyncllm_abi();
// The name of the index'th best instruction set that this CPU has, or null past the last.
const char* asyncllm_isa(int64_t index);
// How many floats of scratch an Attention op needs.
int64_t asyncllm_attention_scratch(int64_t isa, int64_t queries, int64_t context, int64_t head_size, int64_t threads);
// Returns null if the threads can't be started. The caller of asyncllm_run counts as one of them.
ThreadPool* asyncllm_start_threads(int64_t threads);
void asyncllm_join_threads(ThreadPool* pool);
// A pool serves one call at a time. Unless `seconds` is null, each op's time is added to its entry.
void asyncllm_run(int64_t isa, ThreadPool* pool, const Op* ops, int64_t count, int64_t rows, int64_t sequences,
                  int64_t logit_rows, int64_t pooled_rows, double* seconds);
}
#pragma GCC visibility pop

}  // namespace asyncllm
