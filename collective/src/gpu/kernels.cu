// Moves a whole batch between its tensors and the fusion buffer in one launch, scaling and converting on the way.
// Each block handles one tile of one tensor. `make ptx` compiles this file to kernels.ptx, which the library embeds.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

// These mirror plan.rs and packer.rs.
enum DType { BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };
enum Coding { VALUE, KEY_FOR_MIN, KEY_FOR_MAX, MEAN };
struct Entry { uint64_t address, bytes, offset, first_tile; };
struct Launch {
    const Entry *entries;
    char *buffer;
    uint64_t identity;
    double scale;
    uint32_t count, is_unpacking, tensor_type, buffer_type, tensor_bytes, buffer_bytes, coding, ranks;
};
constexpr int THREADS = 256, COPY_TILE_BYTES = 16384, TILE_LEN = 4096;

struct Tile { char *from, *to; uint32_t len; };

// Finds this block's tile, with each thread looking at one entry. It has no elements if its rank has joined, and the
// buffer is then filled with the identity here.
__device__ __forceinline__ Tile find_tile(const Launch &launch, uint32_t tile_len, uint32_t tensor_bytes, uint32_t buffer_bytes) {
    uint32_t started = 0;
    for (uint32_t first = 0; first == started && first < launch.count; first += THREADS) {
        uint32_t index = first + threadIdx.x;
        started += __syncthreads_count(index < launch.count && launch.entries[index].first_tile <= blockIdx.x);
    }
    Entry entry = launch.entries[started - 1];
    uint64_t start = (blockIdx.x - entry.first_tile) * tile_len;
    uint32_t len = uint32_t(min(entry.bytes - start * tensor_bytes, uint64_t(tile_len) * tensor_bytes)) / tensor_bytes;
    char *tensor = (char *)entry.address + start * tensor_bytes, *buffer = launch.buffer + entry.offset + start * buffer_bytes;
    if (entry.address) return launch.is_unpacking ? Tile{buffer, tensor, len} : Tile{tensor, buffer, len};
    for (uint32_t at = threadIdx.x; !launch.is_unpacking && at < len * buffer_bytes; at += THREADS)
        buffer[at] = launch.identity >> at % 8 * 8;
    return {buffer, buffer, 0};
}

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T lanes[N]; };

// Applies `convert` to every element, 16 bytes at a time where the tensor is aligned, with four loads in flight.
template <class From, class To, class Convert> __device__ __forceinline__ void transform(Tile tile, Convert convert) {
    constexpr int N = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To)), LOADS = 4;
    auto from = (const Vector<From, N> *)tile.from;
    auto to = (Vector<To, N> *)tile.to;
    uint32_t vectors = uint64_t(from) % sizeof *from || uint64_t(to) % sizeof *to ? 0 : tile.len / N;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < vectors; first += LOADS * THREADS) {
        Vector<From, N> loaded[LOADS];
#pragma unroll
        for (int load = 0; load < LOADS; load++)
            if (first + load * THREADS < vectors) loaded[load] = from[first + load * THREADS];
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            if (first + load * THREADS >= vectors) break;
            Vector<To, N> converted;
#pragma unroll
            for (int lane = 0; lane < N; lane++) converted.lanes[lane] = convert(loaded[load].lanes[lane]);
            to[first + load * THREADS] = converted;
        }
    }
#pragma unroll 1
    for (uint32_t at = vectors * N + threadIdx.x; at < tile.len; at += THREADS)
        ((To *)tile.to)[at] = convert(((const From *)tile.from)[at]);
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_bytes(Launch launch) {
    Tile tile = find_tile(launch, COPY_TILE_BYTES, 1, 1);
    if ((uint64_t(tile.from) | uint64_t(tile.to) | tile.len) % 4 == 0)
        transform<uint32_t, uint32_t>({tile.from, tile.to, tile.len / 4}, [](uint32_t word) { return word; });
    else
        transform<char, char>(tile, [](char byte) { return byte; });
}

// The multiplication is done in double if either type is, and otherwise in float, as on the host.
template <class From, class To> __device__ __forceinline__ To scaled(From value, double scale) {
    if constexpr (sizeof(From) == 8 && sizeof(To) == 8) return value * scale;
    else if constexpr (sizeof(From) == 8) return To(float(value * scale));
    else if constexpr (sizeof(To) == 8) return float(value) * scale;
    else return To(float(value) * float(scale));
}

template <class Body> __device__ __forceinline__ void with_float(uint32_t type, Body body) {
    if (type == F16) body(__half());
    else if (type == BF16) body(__nv_bfloat16());
    else if (type == F32) body(float());
    else body(double());
}

extern "C" __global__ void __launch_bounds__(THREADS) convert_floats(Launch launch) {
    Tile tile = find_tile(launch, TILE_LEN, launch.tensor_bytes, launch.buffer_bytes);
    with_float(launch.is_unpacking ? launch.buffer_type : launch.tensor_type, [&](auto from) {
        with_float(launch.is_unpacking ? launch.tensor_type : launch.buffer_type, [&](auto to) {
            using From = decltype(from);
            using To = decltype(to);
            // Types of one size are never converted to each other, nor float and double.
            if constexpr (sizeof(From) == 2 || sizeof(To) == 2 || sizeof(From) == sizeof(To))
                transform<From, To>(tile, [&](From value) { return scaled<From, To>(value, launch.scale); });
        });
    });
}

// An integer of a type that is known at run time.
struct Integer {
    uint32_t bytes;
    bool is_signed;

    __device__ __int128 wrap(uint64_t bits) const {
        int shift = 64 - 8 * bytes;
        return is_signed ? __int128(int64_t(bits << shift) >> shift) : __int128(bits << shift >> shift);
    }
    __device__ __int128 load(const char *at) const {
        return wrap(bytes == 1 ? *(uint8_t *)at : bytes == 2 ? *(uint16_t *)at : bytes == 4 ? *(uint32_t *)at : *(uint64_t *)at);
    }
    __device__ void store(char *at, uint64_t bits) const {
        if (bytes == 1) *(uint8_t *)at = bits;
        else if (bytes == 2) *(uint16_t *)at = bits;
        else if (bytes == 4) *(uint32_t *)at = bits;
        else *(uint64_t *)at = bits;
    }
    // Rounds toward zero and saturates. A factor of one keeps the bits that a double would lose.
    __device__ __int128 scale(__int128 value, double factor) const {
        if (factor == 1) return value;
        uint64_t greatest = ~0ull >> (64 - 8 * bytes + is_signed);
        if (!is_signed) return min(uint64_t(__double2ull_rz(uint64_t(value) * factor)), greatest);
        return max(min(int64_t(__double2ll_rz(int64_t(value) * factor)), int64_t(greatest)), -int64_t(greatest) - 1);
    }
};

__device__ void convert_integer(const Launch &launch, const char *from, char *to) {
    uint32_t type = launch.tensor_type;
    Integer tensor{launch.tensor_bytes, type == I8 || type == I16 || type == I32 || type == I64};
    Integer word{min(launch.buffer_bytes, 8u), true};
    bool has_halves = launch.buffer_bytes == 16;
    if (launch.is_unpacking) {
        __int128 value = has_halves ? (word.load(from) << 32) + word.load(from + 8) : word.load(from);
        if (launch.coding == MEAN) value /= launch.ranks;
        tensor.store(to, tensor.scale(tensor.wrap(value), launch.scale));
    } else {
        __int128 value = tensor.scale(tensor.load(from), launch.scale);
        word.store(to, has_halves ? value >> 32 : value);
        if (has_halves) word.store(to + 8, uint32_t(value));
    }
}

// Flipping all but the sign of a negative float's bits orders floats as integers, and undoes itself.
template <class T> __device__ void convert_key(const Launch &launch, const char *from, char *to) {
    Integer key{launch.buffer_bytes, true};
    int64_t greatest = sizeof(T) == 8 ? INT64_MAX : INT32_MAX;
    auto flip = [&](int64_t bits) { return bits < 0 ? bits ^ greatest : bits; };
    if (launch.is_unpacking) {
        int64_t bits = flip(key.load(from));
        if constexpr (sizeof(T) == 8) *(T *)to = __longlong_as_double(bits) * launch.scale;
        else *(T *)to = scaled<float, T>(__int_as_float(bits), launch.scale);
    } else {
        T value = scaled<T, T>(*(const T *)from, launch.scale);
        int64_t bits = sizeof(T) == 8 ? __double_as_longlong(scaled<T, double>(value, 1)) : __float_as_int(float(value));
        int64_t for_nan = launch.coding == KEY_FOR_MIN ? ~greatest : greatest;
        key.store(to, isnan(scaled<T, double>(value, 1)) ? for_nan : flip(bits));
    }
}

// The rare conversions, one element at a time.
extern "C" __global__ void __launch_bounds__(THREADS) convert_others(Launch launch) {
    Tile tile = find_tile(launch, TILE_LEN, launch.tensor_bytes, launch.buffer_bytes);
#pragma unroll 1
    for (uint32_t at = threadIdx.x; at < tile.len; at += THREADS) {
        const char *from = tile.from + at * (launch.is_unpacking ? launch.buffer_bytes : launch.tensor_bytes);
        char *to = tile.to + at * (launch.is_unpacking ? launch.tensor_bytes : launch.buffer_bytes);
        if (launch.tensor_type < F16) convert_integer(launch, from, to);
        else with_float(launch.tensor_type, [&](auto value) { convert_key<decltype(value)>(launch, from, to); });
    }
}
