// RoPE with the write to a cache of 8-bit codes, which ops/formats/scaled_kv.py defines.
// It is compiled for the HEAD_SIZE, for the TURN_SIZE, and for whether the codes are FP8 or int8.
#include "common.cuh"

constexpr int kPacks = HEAD_SIZE / kPack;
constexpr int kLanePacks = (kPacks + kWarp - 1) / kWarp;
constexpr float kLargestCode = FP8 ? 448 : 127;
constexpr unsigned kSmallestNormal = 0x00800000, kInfinity = 0x7F800000, kNan = 0x7FC00000, kSign = 0x80000000;

// One pack of a head, whose first `2 * apart` packs are rotated. `angles` has the cosines, and then the sines.
// The products are not fused with their sum, so that the codes are those that `reference` chooses.
__device__ inline Floats rotated(const Pack* head, int piece, const Floats* angles, int apart) {
  Floats own = widen(head[piece]);
  if (piece >= 2 * apart) return own;
  const bool is_low = piece < apart;
  const int pair = is_low ? piece : piece - apart;
  const Floats other = widen(head[is_low ? piece + apart : pair]), cos = angles[pair], sin = angles[apart + pair];
#pragma unroll
  for (int j = 0; j < kPack; ++j)
    own.at[j] = __fmul_rn(own.at[j], cos.at[j]) + __fmul_rn(is_low ? -other.at[j] : other.at[j], sin.at[j]);
  return own;
}

// Neighbouring lanes hold neighbouring packs, so the Hadamard matrix's last stages go between lanes.
__device__ inline void turn(Floats& x) {
#pragma unroll
  for (int distance = 1; distance < kPack; distance *= 2) {
    const Floats before = x;
#pragma unroll
    for (int j = 0; j < kPack; ++j) x.at[j] = before.at[j ^ distance] + (j & distance ? -before.at[j] : before.at[j]);
  }
#pragma unroll
  for (int distance = 1; distance < TURN_SIZE / kPack; distance *= 2)
#pragma unroll
    for (float& own : x.at) own = __shfl_xor_sync(~0u, own, distance) + (threadIdx.x & distance ? -own : own);
}

// The nearest code, with ties to even. GPUs before Ada have no instruction that rounds to fp8.
__device__ inline unsigned nearest_code(float steps) {
#if FP8
  const unsigned bits = __float_as_uint(steps) & ~kSign, sign = (__float_as_uint(steps) & kSign) >> 24;
  if (fabsf(steps) < 1.0f / 64) return sign | static_cast<unsigned>(rintf(fabsf(steps) * 512));  // a subnormal
  constexpr int kDropped = 23 - 3, kBiasChange = 127 - 7;
  return sign | (((bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped) - (kBiasChange << 3));
#else
  return static_cast<int>(rintf(steps)) & 0xFF;
#endif
}

// A warp takes one head of a row. Queries are rotated in place. `width` and `slot_stride` count bytes.
extern "C" __global__ void rope_write_scaled_kv(Pack* qkv, const Floats* rope, const int* positions, const int* slots,
                                                char* keys, char* values, i64 heads, i64 kv_heads, i64 apart, i64 width,
                                                i64 slot_stride) {
  wait_for_previous_kernel();
  const int head = column() / kWarp, lane = threadIdx.x % kWarp;
  const i64 all_heads = heads + 2 * kv_heads, slot = slots[blockIdx.x];
  const bool is_value = head >= heads + kv_heads;
  Pack* source = qkv + (blockIdx.x * all_heads + head) * kPacks;
  const Floats* angles = rope + positions[blockIdx.x] * 2 * apart;
  Floats x[kLanePacks] = {};
#pragma unroll
  for (int i = 0, piece = lane; i < kLanePacks; ++i, piece += kWarp)
    if (head < all_heads && piece < kPacks) x[i] = rotated(source, piece, angles, is_value ? 0 : apart);
  __syncthreads();  // queries are rotated in place, so every lane must have read its partner's pack by now
  if (head < heads) {
#pragma unroll
    for (int i = 0, piece = lane; i < kLanePacks; ++i, piece += kWarp)
      if (piece < 2 * apart) source[piece] = narrow(x[i]);
    return;
  }
  if (head >= all_heads || slot < 0) return;

  unsigned largest = 0;  // magnitudes are in the order of their bits, in which NaN comes last
#pragma unroll
  for (Floats& pack : x) {
    turn(pack);
#pragma unroll
    for (const float one : pack.at) largest = Max()(largest, __float_as_uint(one) & ~kSign);
  }
  largest = warp_reduce(largest, Max());
  const float scale = largest < kInfinity ? __uint_as_float(largest) / kLargestCode : __uint_as_float(kNan);

  const int kv_head = head - heads - (is_value ? kv_heads : 0);
  char* row = (is_value ? values : keys) + slot * slot_stride;
#pragma unroll
  for (int i = 0, piece = lane; i < kLanePacks; ++i, piece += kWarp) {
    if (piece >= kPacks) continue;
    u64 codes = 0;
    if (scale >= __uint_as_float(kSmallestNormal)) {
#pragma unroll
      for (int j = 0; j < kPack; ++j) codes |= static_cast<u64>(nearest_code(x[i].at[j] / scale)) << 8 * j;
    }
    reinterpret_cast<u64*>(row)[kv_head * kPacks + piece] = codes;
  }
  // The last head also zeroes the padding, which would otherwise carry an earlier request's bytes to the stores.
  float* scales = reinterpret_cast<float*>(row + kv_heads * HEAD_SIZE);
  const int words = (width - kv_heads * HEAD_SIZE) / sizeof(float);
  if (lane == 0 || (kv_head == kv_heads - 1 && kv_head + lane < words)) scales[kv_head + lane] = lane ? 0 : scale;
}
