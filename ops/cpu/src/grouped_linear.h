// Multiplies each choice's row by the matrix that it names, so that a matrix is read once for all that chose it.
//
// The choices are sorted by matrix. A tile is some of one matrix's choices and some of its outputs, which one thread
// computes as an ordinary product. So every weight format serves, and a row's bits owe nothing to the other rows.
#pragma once

#include "experts.h"
#include "formats.h"

namespace asyncllm::ASYNCLLM_ISA {

template <class T>
class GroupedProduct {
public:
    GroupedProduct(const GroupedLinear& op, const Step& step) : op_(op), step_(step) { sort_choices(); }

    void run() const {
        // With few rows there are few batches, so their outputs are cut up until every thread has several tiles.
        constexpr int64_t kTilesPerThread = 8;
        const int64_t batches = first_batches_[op_.matrices], threads = thread_count(step_);
        const int64_t for_balance = threads > 1 ? ceil_div(kTilesPerThread * threads, batches) : 1;
        const int64_t parts = std::clamp(for_balance, ceil_div(panels_, op_.tile_outputs / kLanes), panels_);
        for_tiles(step_, batches * parts, [&](int64_t tile, int64_t thread) {
            const int32_t batch = tile / parts, *firsts = first_batches_;
            const int64_t matrix = std::upper_bound(firsts, firsts + op_.matrices, batch) - firsts - 1;
            const Range own = even_part(choices_of(matrix), batches_of(matrix), batch - firsts[matrix]);
            const int32_t* choices = op_.sorted + starts_[matrix] + own.first;
            multiply(matrix, choices, own.size(), even_part(panels_, parts, tile % parts), thread);
        });
    }

private:
    // A counting sort, into `op_.sorted`.
    void sort_choices() {
        const int64_t count = step_.rows * op_.top_k;
        const auto matrix_of = [&](int64_t choice) { return op_.choices ? op_.choices[choice] : choice % op_.top_k; };
        std::fill_n(starts_, op_.matrices + 1, 0);
        for (int64_t choice = 0; choice < count; ++choice) ++starts_[matrix_of(choice)];
        for (int64_t matrix = 0; matrix < op_.matrices; ++matrix) starts_[matrix + 1] += starts_[matrix];
        for (int64_t choice = count - 1; choice >= 0; --choice) op_.sorted[--starts_[matrix_of(choice)]] = choice;
        first_batches_[0] = 0;
        for (int64_t matrix = 0; matrix < op_.matrices; ++matrix)
            first_batches_[matrix + 1] = first_batches_[matrix] + batches_of(matrix);
    }

    int64_t choices_of(int64_t matrix) const { return starts_[matrix + 1] - starts_[matrix]; }

    // A batch is as many of a matrix's choices as a tile has room for.
    int64_t batches_of(int64_t matrix) const { return ceil_div(choices_of(matrix), op_.tile_rows); }

    void multiply(int64_t matrix, const int32_t* choices, int64_t rows, Range panels, int64_t thread) const {
        const int64_t inputs = op_.matrix.inputs, first_output = panels.first * kLanes, own = thread * op_.tile_rows;
        float* x = op_.tile_x + own * inputs;
        for (int64_t row = 0; row < rows; ++row)
            std::copy_n(op_.x + choices[row] / op_.choices_per_x * inputs, inputs, x + row * inputs);

        Matrix part = op_.matrix;
        const int64_t panel_bytes = op_.matrix_bytes / panels_;
        part.panels = static_cast<char*>(part.panels) + matrix * op_.matrix_bytes + panels.first * panel_bytes;
        part.outputs = std::min(panels.end * kLanes, part.outputs) - first_output;
        if (part.input_order) part.input_order += matrix * inputs;
        const float* bias = op_.bias ? op_.bias + matrix * op_.matrix.outputs + first_output : nullptr;
        float* out = op_.tile_out + own * op_.tile_outputs;
        char* quantized_x = static_cast<char*>(op_.tile_quantized_x) + own * op_.quantized_row_bytes;
        linear<T>({x, part, bias, out, part.outputs, 0, quantized_x, op_.tile_row_scales + own},
                  {nullptr, rows, 0, step_.byte_kernels, step_.weight_streams});

        for (int64_t row = 0; row < rows; ++row)
            std::copy_n(out + row * part.outputs, part.outputs,
                        op_.out + choices[row] * op_.out_width + op_.first_column + first_output);
    }

    const GroupedLinear& op_;
    const Step& step_;
    const int64_t panels_ = ceil_div(op_.matrix.outputs, kLanes);
    // For each matrix, and for the end: where its choices start in `op_.sorted`, and the number of its first batch.
    int32_t starts_[kMaxExperts + 1], first_batches_[kMaxExperts + 1];
};

template <class T>
void grouped_linear(const GroupedLinear& op, const Step& step) {
    GroupedProduct<T>(op, step).run();
}

}  // namespace asyncllm::ASYNCLLM_ISA
